"""Ops that make a float tensor from integers and a few float operands."""

from onward.ir import Node, Value, emit, full, op
from onward.ir.ops.codes import TRAINED
from onward.ir.ops.indexing import iota, padded
from onward.passes.autodiff.registry import composite, define


def _one_hot_values(g: Value, y: Value, indices: Value, depth: Value, values: Value, axis: int) -> Value:
    hot = emit("OneHot", [indices, depth, iota([2]).astype(y.dtype)], {"axis": axis}, types=[y.type])[0]
    return op.Concat(*((g * part).sum().reshape([1]) for part in (1 - hot, hot)), axis=0)


def _scale(g: Value, y: Value, x: Value, scale: Value, *zero: Value, axis: int, block_size: int) -> Value:
    terms = g * op.DequantizeLinear(x, full(scale.type, 1), *zero, axis=axis, block_size=block_size)
    if scale.size == 1:
        return terms.sum().reshape(scale.shape)
    axis %= x.ndim
    if not block_size:
        return terms.sum([other for other in range(x.ndim) if other != axis])
    blocks = padded(terms, {axis: (0, -x.shape[axis] % block_size)})
    return blocks.reshape([*scale.shape[: axis + 1], block_size, *scale.shape[axis + 1 :]]).sum(axis + 1)


@composite(TRAINED)
def _trained_codes(node: Node, codes: Value) -> Value:
    """For an op that reads the integers themselves."""
    return codes.astype(node.outputs[0].dtype)


define("OneHot", None, None, _one_hot_values)
define("DequantizeLinear", None, _scale)
define(
    "Range",
    lambda g, y, start, limit, delta: g.sum().reshape(start.shape),
    None,
    lambda g, y, start, limit, delta: (g * iota(y.shape).astype(y.dtype)).sum().reshape(delta.shape),
)
