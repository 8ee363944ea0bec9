"""Convolution and pooling on a GPU: cuDNN where a standard op leads to it, or else im2col and a matmul."""

from collections.abc import Callable, Sequence

from onward.backends.backend import Backend
from onward.backends.portable.im2col import batch_last, unfold
from onward.backends.portable.registry import lowering as portable
from onward.ir import Node, TensorType, Value, Window, ancestors, emit, full, op
from onward.ir.ops.indexing import padded
from onward.ir.ops.window import pool_window
from onward.ir.types import BFLOAT16, INT64
from onward.passes.lowering import Lowering, Lowerings, Outputs

# These take the place of the portable ones.
lowering = Lowerings()
# The kernels count elements in int32, and patches are many times the size of an image.
_MAX_PATCH_ELEMENTS = 2**30


def _cuda(*ops: str, batched: int = 1, sums: bool = False) -> Callable[[Lowering], Lowering]:
    """Registers a lowering, and halves the batch for as long as it would gather too many patches.

    The first `batched` operands have the batch as their first axis. So has the result, unless the op `sums`.
    """

    def register(lower: Lowering) -> Lowering:
        def in_parts(backend: Backend, node: Node, *inputs: Value) -> Outputs:
            whole, rows = lower(backend, node, *inputs), inputs[0].shape[0]
            if not isinstance(whole, Value) or rows < 2 or _largest(whole, inputs) <= _MAX_PATCH_ELEMENTS:
                return whole
            halves = []
            for start, stop in ((0, rows // 2), (rows // 2, rows)):
                operands = [x.slice(0, start, stop) for x in inputs[:batched]] + list(inputs[batched:])
                type_ = whole.type if sums else TensorType(whole.dtype, (stop - start, *whole.shape[1:]))
                (half,) = emit(node.op, operands, node.attrs, types=[type_])
                assert half.node is not None
                lowered = in_parts(backend, half.node, *operands)
                halves.append(lowered if isinstance(lowered, Value) else half)
            return halves[0] + halves[1] if sums else op.Concat(*halves, axis=0)

        return lowering(*ops)(in_parts)

    return register


def _largest(result: Value, inputs: Sequence[Value]) -> int:
    return max((y.size for node in ancestors([result], stop=set(inputs)) for y in node.outputs), default=0)


def _suits_cudnn(x: Value) -> bool:
    """At the IR's opset there is no bfloat16 Conv, but there is a bfloat16 MatMul."""
    return x.ndim <= 5 and x.size > 0 and x.dtype != BFLOAT16


@_cuda("Conv", "MaxPool")
def _kept(backend: Backend, node: Node, x: Value, *others: Value) -> Outputs:
    return None if _suits_cudnn(x) else portable.by_op[node.op](backend, node, x, *others)


@_cuda("AveragePool")
def _average_pool(backend: Backend, node: Node, x: Value) -> Outputs:
    """cuDNN supports no dilation, and counts only padding that is the same on both sides."""
    window = pool_window(node.attrs, x, node.outputs[0])
    plain = window.before == window.after and max(window.dilations) == 1 and not node.attrs["ceil_mode"]
    return None if plain and _suits_cudnn(x) else portable.by_op[node.op](backend, node, x)


@_cuda("onward.AveragePoolGradient")
def _average_pool_gradient(backend: Backend, node: Node, g: Value) -> Outputs:
    return portable.by_op[node.op](backend, node, g)


@_cuda("onward.ConvInputGradient")
def _input_gradient(backend: Backend, node: Node, g: Value, w: Value) -> Outputs:
    if not _suits_cudnn(g):
        return portable.by_op[node.op](backend, node, g, w)
    window: Window = node.attrs["window"]
    geometry = {"strides": window.strides, "dilations": window.dilations, "group": node.attrs["group"]}
    # What the last window leaves over at the end of the input, if the padding is the same on both sides.
    rest = [size + 2 * window.before[i] - window.span(i) for i, size in enumerate(window.input)]
    if all(0 <= extra < stride for extra, stride in zip(rest, window.strides, strict=True)):
        return op.ConvTranspose(g, w, pads=window.before * 2, output_padding=rest, **geometry)
    result = op.ConvTranspose(g, w, **geometry)
    for i, (size, start) in enumerate(zip(window.input, window.before, strict=True)):
        result = padded(result, {2 + i: (0, max(-window.overhang(i), 0))})
        result = result.slice(2 + i, start, start + size)
    return result


@_cuda("onward.ConvWeightGradient", batched=2, sums=True)
def _weight_gradient(backend: Backend, node: Node, g: Value, x: Value) -> Value:
    """No ONNX op runs cuDNN's kernel for this. Winograd's form would magnify the rounding of TF32."""
    window, group = node.attrs["window"], node.attrs["group"]
    columns = g.shape[0] * window.positions
    rows = batch_last(g).reshape((group, g.shape[1] // group, columns))
    patches = unfold(batch_last(x), window).reshape((group, x.shape[1] // group * window.taps, columns))
    return (rows @ patches.mT).reshape(node.outputs[0].shape)


@_cuda("onward.MaxPoolGradient", batched=3)
def _max_pool_gradient(backend: Backend, node: Node, g: Value, x: Value, y: Value) -> Outputs:
    window: Window = node.attrs["window"]
    if not _suits_cudnn(x) or max(window.dilations) > 1:
        return portable.by_op[node.op](backend, node, g, x, y)
    after = [max(window.overhang(axis), 0) for axis in range(window.rank)]
    attrs = {"kernel_shape": window.kernel, "strides": window.strides, "pads": (*window.before, *after)}
    _, indices = emit("MaxPool", [x], attrs, types=[TensorType(x.dtype, y.shape), TensorType(INT64, y.shape)])
    zeros = full(TensorType(g.dtype, (x.size,)), 0)
    sums = op.ScatterElements(zeros, indices.reshape((-1,)), g.reshape((-1,)), reduction="add")
    return sums.reshape(x.shape)
