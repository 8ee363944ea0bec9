"""Convolution and pooling on a GPU: cuDNN's kernels where an op reaches them, else one large product."""

from collections.abc import Callable, Sequence

from onward.ir import Node, TensorType, Value, Window, ancestors, emit, full, op
from onward.ir.indexing import padded
from onward.ir.own_ops import pool_window
from onward.ir.types import BFLOAT16, INT64
from onward.passes.lowering.patches import batch_last, unfold
from onward.passes.lowering.registry import LOWERINGS, Lowering, Target, lowering

_Outputs = Value | Sequence[Value] | None
# The kernels count elements in int32, and patches are many times the size of an image.
_MOST_PATCH_ELEMENTS = 2**30


def _cuda(*ops: str, batched: int = 1, sums: bool = False) -> Callable[[Lowering], Lowering]:
    """Registers a lowering, and halves the batch for as long as it would gather too many patches.

    The first `batched` operands have the batch as their first axis. So has the result, unless the op `sums`.
    """

    def register(lower: Lowering) -> Lowering:
        def in_parts(target: Target, node: Node, *inputs: Value) -> _Outputs:
            whole, rows = lower(target, node, *inputs), inputs[0].shape[0]
            if not isinstance(whole, Value) or rows < 2 or _largest(whole, inputs) <= _MOST_PATCH_ELEMENTS:
                return whole
            halves = []
            for start, stop in ((0, rows // 2), (rows // 2, rows)):
                operands = [x.slice(0, start, stop) for x in inputs[:batched]] + list(inputs[batched:])
                type_ = whole.type if sums else TensorType(whole.dtype, (stop - start, *whole.shape[1:]))
                (half,) = emit(node.op, operands, node.attrs, types=[type_])
                assert half.node is not None
                lowered = in_parts(target, half.node, *operands)
                halves.append(lowered if isinstance(lowered, Value) else half)
            return halves[0] + halves[1] if sums else op.Concat(*halves, axis=0)

        return lowering(*ops, cuda=True)(in_parts)

    return register


def _largest(result: Value, inputs: Sequence[Value]) -> int:
    return max((y.size for node in ancestors([result], stop=set(inputs)) for y in node.outputs), default=0)


def _suits_cudnn(x: Value) -> bool:
    """At the IR's opset there is no bfloat16 Conv, but there is a bfloat16 MatMul."""
    return x.ndim <= 5 and x.size > 0 and x.dtype != BFLOAT16


@_cuda("Conv", "MaxPool")
def _kept(target: Target, node: Node, x: Value, *others: Value) -> _Outputs:
    return None if _suits_cudnn(x) else LOWERINGS[node.op](target, node, x, *others)


@_cuda("AveragePool")
def _average_pool(target: Target, node: Node, x: Value) -> _Outputs:
    """cuDNN knows no dilation, and counts only padding that is the same on both sides."""
    window = pool_window(node.attrs, x, node.outputs[0])
    plain = window.before == window.after and max(window.dilations) == 1 and not node.attrs["ceil_mode"]
    return None if plain and _suits_cudnn(x) else LOWERINGS[node.op](target, node, x)


@_cuda("onward.AveragePoolGradient")
def _average_pool_gradient(target: Target, node: Node, g: Value) -> _Outputs:
    return LOWERINGS[node.op](target, node, g)


@_cuda("onward.ConvInputGradient")
def _input_gradient(target: Target, node: Node, g: Value, w: Value) -> _Outputs:
    if not _suits_cudnn(g):
        return LOWERINGS[node.op](target, node, g, w)
    window: Window = node.attrs["window"]
    geometry = {"strides": window.strides, "dilations": window.dilations, "group": node.attrs["group"]}
    # What the last window leaves over at the end of the input, if the padding is the same on both sides.
    rest = [size + 2 * window.before[i] - window.span(i) for i, size in enumerate(window.input)]
    if all(0 <= extra < stride for extra, stride in zip(rest, window.strides, strict=True)):
        return op.ConvTranspose(g, w, pads=window.before * 2, output_padding=rest, **geometry)
    result = op.ConvTranspose(g, w, **geometry)
    for i, (size, start) in enumerate(zip(window.input, window.before, strict=True)):
        result = padded(result, {2 + i: (0, max(start + size - window.span(i), 0))})
        result = result.slice(2 + i, start, start + size)
    return result


@_cuda("onward.ConvWeightGradient", batched=2, sums=True)
def _weight_gradient(target: Target, node: Node, g: Value, x: Value) -> Value:
    """No ONNX op reaches cuDNN's kernel for this. Winograd's form would magnify the rounding of TF32."""
    window, group = node.attrs["window"], node.attrs["group"]
    columns = g.shape[0] * window.positions
    rows = batch_last(g).reshape((group, g.shape[1] // group, columns))
    patches = unfold(batch_last(x), window).reshape((group, x.shape[1] // group * window.taps, columns))
    return (rows @ patches.mT).reshape(node.outputs[0].shape)


@_cuda("onward.MaxPoolGradient", batched=3)
def _max_pool_gradient(target: Target, node: Node, g: Value, x: Value, y: Value) -> _Outputs:
    window: Window = node.attrs["window"]
    if not _suits_cudnn(x) or max(window.dilations) > 1:
        return LOWERINGS[node.op](target, node, g, x, y)
    after = [max(window.span(i) - window.before[i] - size, 0) for i, size in enumerate(window.input)]
    attrs = {"kernel_shape": window.kernel, "strides": window.strides, "pads": (*window.before, *after)}
    _, indices = emit("MaxPool", [x], attrs, types=[TensorType(x.dtype, y.shape), TensorType(INT64, y.shape)])
    zeros = full(TensorType(g.dtype, (x.size,)), 0)
    return op.ScatterElements(zeros, indices.reshape((-1,)), g.reshape((-1,)), reduction="add").reshape(
        x.shape
    )
