"""Flash attention in standard ops. Both passes compute the weights, and `simplify` merges the two."""

import math
from collections.abc import Sequence

from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import Node, Value, full, op
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT
from onward.ir.types import FLOAT32, FLOAT64


@lowering(ATTENTION)
def _forward(
    backend: Backend, node: Node, q: Value, k: Value, v: Value, mask: Value | None = None, *draws: Value
) -> Sequence[Value]:
    used = _dropped(node, _weights(node, q, k, mask), *draws).astype(v.dtype)
    return [(used @ v).reshape(node.outputs[0].shape), full(node.outputs[1].type, 0)]


@lowering(ATTENTION_GRADIENT)
def _backward(
    backend: Backend,
    node: Node,
    g: Value,
    result: Value,
    saved: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *draws: Value,
) -> Sequence[Value]:
    weights, g = _weights(node, q, k, mask), _stacked(g, k)
    d_weights = _dropped(node, (g @ v.mT).astype(weights.dtype), *draws)
    d_scores = (weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))).astype(q.dtype)
    scale, used = node.attrs["scale"], _dropped(node, weights, *draws).astype(v.dtype)
    return [(d_scores @ k * scale).reshape(q.shape), d_scores.mT @ _stacked(q, k) * scale, used.mT @ g]


def _stacked(x: Value, k: Value) -> Value:
    """The rows of the heads that share their keys, as one matrix."""
    heads = math.prod(k.shape[:-2])
    return x.reshape((*k.shape[:-2], math.prod(x.shape[:-1]) // heads, x.shape[-1]))


def _weights(node: Node, q: Value, k: Value, mask: Value | None) -> Value:
    """Stacked, and in at least float32."""
    scores = (_stacked(q * node.attrs["scale"], k) @ k.mT).astype(FLOAT64 if q.dtype == FLOAT64 else FLOAT32)
    if mask is not None:
        scores = _stacked(scores.reshape((*q.shape[:-1], k.shape[-2])) + mask.astype(scores.dtype), k)
    weights = op.Softmax(scores, axis=-1)
    return op.Where(op.IsNaN(weights), 0, weights) if node.attrs["zero_nan_rows"] else weights


def _dropped(node: Node, x: Value, coarse: Value | None = None, fine: Value | None = None) -> Value:
    if coarse is None or fine is None:
        return x
    keep = (coarse * fine > int(node.attrs["threshold"])).reshape(x.shape)
    return x * (keep.astype(x.dtype) * float(node.attrs["keep_scale"]))
