"""The integers of a quantised tensor as floats, through which a gradient passes straight.

A graph keeps its integer ops. Whatever turns their results into floats again asks `as_float`, which computes
the same numbers from the floats that they were made of.
"""

import numpy as np

from onward.ir.builder import emit, op, replay
from onward.ir.constants import array_of
from onward.ir.ops.gradients import stop_gradient
from onward.ir.schema import VIEWS
from onward.ir.types import FLOAT32, DType, TensorType
from onward.ir.value import Value, constant

# Stands for a quantised weight that trains. Its operand has the integers as floats, or, if they are packed
# several to a byte, the matrix that they stand for.
TRAINED = "onward.TrainedCodes"
# The ops that ONNX Runtime's quantiser leaves to work on integers.
_MOVES = VIEWS | {"Concat", "Expand", "Gather", "GatherElements", "MaxPool", "Pad", "Relu", "Resize"}
_MOVES |= {"Clip", "DepthToSpace", "Slice", "SpaceToDepth", "Split", "Transpose", "Where"}
_SUMS = ("ConvInteger", "MatMulInteger")


def rounded(x: Value) -> Value:
    """Rounds, with the gradient of the identity."""
    return x + stop_gradient(op.Round(x) - x)


def trained_codes(codes: Value, stored: TensorType) -> Value:
    return emit(TRAINED, [codes], types=[stored])[0]


def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def limits_of(dtype: DType) -> tuple[float, float]:
    """Also of integers of less than a byte, which NumPy does not know."""
    count = 2.0 ** int(dtype.name.rpartition("int")[2])
    return (0, count - 1) if dtype.name.startswith("u") else (-count / 2, count / 2 - 1)


def is_computed(x: Value) -> bool:
    """Whether the integers were made from floats, which may want a gradient."""
    if (node := x.node) is None or x.static or not is_integer(x.dtype):
        return False
    if node.op in (TRAINED, "QuantizeLinear", "DynamicQuantizeLinear", *_SUMS):
        return x is node.outputs[0]
    if x.dtype.itemsize > 2:  # a bias may be added to an integer layer
        return node.op in (*VIEWS, "Add") and any(map(_is_sum, node.operands))
    return node.op in _MOVES and any(is_computed(each) for each in node.operands if each.dtype == x.dtype)


def _is_sum(x: Value) -> bool:
    node = x.made_by(*VIEWS)
    return _is_sum(node.operands[0]) if node else x.made_by(TRAINED, *_SUMS) is not None


def as_float(x: Value) -> Value:
    if (node := x.node) is None or not is_computed(x):
        # ONNX Runtime has few kernels for elements of less than a byte.
        return constant(array_of(x), FLOAT32) if x.static else x.astype(FLOAT32)
    first, attrs = node.operands[0], node.attrs
    if node.op == TRAINED:
        return first
    if node.op == "QuantizeLinear":
        scale, zero = (*node.inputs, None)[1:3]
        assert scale is not None
        return _codes(first, scale, zero, x.dtype, attrs["axis"], attrs["block_size"])
    if node.op == "DynamicQuantizeLinear":  # the scale would pass a gradient to the extreme elements only
        detached = first.made_by("onward.StopGradient")
        return _codes(detached.operands[0] if detached else first, node.outputs[1], node.outputs[2], x.dtype)
    if node.op in _SUMS:
        second, (zero, second_zero) = node.operands[1], (*node.inputs, None, None)[2:4]
        if node.op == "ConvInteger":
            return op.Conv(centred(first, zero), centred(second, second_zero, 0), **attrs)
        return centred(first, zero, -2) @ centred(second, second_zero, -1)
    inputs = [as_float(each) if each is not None and each.dtype == x.dtype else each for each in node.inputs]
    result = replay(node, inputs)[node.outputs.index(x)]
    return rounded(result - 0.499) if node.op == "Resize" and attrs["mode"] != "nearest" else result


def centred(x: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    return as_float(x) if zero is None else as_float(x) - spread(as_float(zero), x, axis, block)


def dequantized(x: Value, scale: Value, zero: Value | None = None, axis: int = 1, block: int = 0) -> Value:
    return (centred(x, zero, axis, block) * spread(scale.astype(FLOAT32), x, axis, block)).astype(scale.dtype)


def spread(per_part: Value, x: Value, axis: int, block: int = 0) -> Value:
    """Scales or zero points of the whole tensor, of channels or of blocks, in a shape that broadcasts."""
    if per_part.size == 1:
        return per_part.reshape(())
    axis %= x.ndim
    if block:
        return per_part.take(np.arange(x.shape[axis]) // block, axis)
    return per_part.reshape([-1, *[1] * (x.ndim - 1 - axis)]) if per_part.ndim == 1 else per_part


def _codes(x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int = 1, block: int = 0) -> Value:
    """As in PyTorch, an element that is clipped gets no gradient."""
    steps = rounded(x.astype(FLOAT32) / spread(scale.astype(FLOAT32), x, axis, block))
    codes = steps if zero is None else steps + spread(as_float(zero), x, axis, block)
    return op.Clip(codes, *limits_of(dtype))
