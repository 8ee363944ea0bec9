"""Pooling and its gradients, with the channels last."""

from onward.backends.cpu.lowerings.calls import specialised
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.ir import Node, Shape, TensorType, Value, Window
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.ops.window import pool_window
from onward.ir.types import BFLOAT16, FLOAT32

_RANK = 3  # of the template's windows


@lowering("MaxPool", "AveragePool", "onward.MaxPoolGradient", "onward.AveragePoolGradient")
def _pool(machine: Machine, node: Node, *operands: Value) -> Value | None:
    result, name = node.outputs[0], node.op.removeprefix("onward.")
    is_gradient = name.endswith("Gradient")
    window = node.attrs["window"] if is_gradient else pool_window(node.attrs, operands[0], result)
    if len(node.outputs) > 1 or window.rank > _RANK or result.dtype not in (FLOAT32, BFLOAT16):
        return None
    if not all(value.size > 0 and value.dtype == result.dtype for value in (*operands, result)):
        return None
    batch, channels, *spatial = result.shape
    source = specialised(
        "ops/pooling.h",
        machine,
        work=2 * batch * channels * window.positions * window.taps,
        BATCH=batch,
        CHANNELS=channels,
        BFLOAT16=result.dtype == BFLOAT16,
        MAXIMUM=name.startswith("Max"),
        GRADIENT=is_gradient,
        **_geometry(window, node.attrs.get("count_padding" if is_gradient else "count_include_pad", 0)),
    )
    type_ = TensorType(result.dtype, (batch, *spatial, channels))
    (y,) = call_kernel(Kernel(name, source), [x.moveaxis(1, -1) for x in operands], [type_])
    return y.moveaxis(-1, 1)


def _geometry(window: Window, count_padding: int) -> dict[str, int | Shape]:
    def at_rank(sizes: Shape, fill: int = 1) -> Shape:
        return (fill,) * (_RANK - window.rank) + tuple(map(int, sizes))

    read = [window.coordinates(axis).ravel() for axis in range(window.rank)]
    low = tuple(-before * count_padding for before in window.before)
    high = tuple(size + after * count_padding for size, after in zip(window.input, window.after, strict=True))
    return {
        "INPUT": at_rank(window.input),
        "OUTPUT": at_rank(window.output),
        "KERNEL": at_rank(window.kernel),
        "STRIDES": at_rank(window.strides),
        "DILATIONS": at_rank(window.dilations),
        "BEFORE": at_rank(window.before, 0),
        "LOW": at_rank(low, 0),
        "HIGH": at_rank(high),
        "PADDED": any(c.min() < 0 or c.max() >= size for c, size in zip(read, window.input, strict=True)),
        "TILES": all(sorted(c) == list(range(size)) for c, size in zip(read, window.input, strict=True)),
    }
