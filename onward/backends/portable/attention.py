"""Flash attention in standard ops. Both passes compute the weights, and `simplify` merges the two."""

from collections.abc import Sequence

from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import Node, Value, full, op
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT


@lowering(ATTENTION)
def _forward(
    backend: Backend, node: Node, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Sequence[Value]:
    return [_weights(node, q, k, mask) @ v, full(node.outputs[1].type, 0)]


@lowering(ATTENTION_GRADIENT)
def _backward(
    backend: Backend, node: Node, g: Value, result: Value, saved: Value, *operands: Value
) -> Sequence[Value]:
    q, k, v, *mask = operands
    weights, d_weights = _weights(node, q, k, *mask), g @ v.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
    scale = node.attrs["scale"]
    return [d_scores @ k * scale, d_scores.mT @ q * scale, weights.mT @ g]


def _weights(node: Node, q: Value, k: Value, mask: Value | None = None) -> Value:
    scores = (q * node.attrs["scale"]) @ k.mT
    weights = op.Softmax(scores if mask is None else scores + mask, axis=-1)
    return op.Where(op.IsNaN(weights), 0, weights) if node.attrs["zero_nan_rows"] else weights
