"""Pooling and its gradients, channels-last. A gradient gathers from its windows, and so needs no atomics."""

import numpy as np

from onward.backends.backend import Backend
from onward.backends.cuda.kernels.registry import lowering
from onward.backends.cuda.kernels.windows import KERNEL_FLOATS, gather_pixels, has_plain_floats
from onward.backends.portable.pooling import average_shares
from onward.ir import DType, Node, Shape, TensorType, Value, Window, constant, op
from onward.ir.ops.window import pool_window
from onward.ir.types import FLOAT32, INT32

_MAX_EXACT_COUNT = 1 << 24  # in float32
# The first maximum wins, and so does the first NaN.
_KEEP_MAXIMUM = """\
v = tl.load(x + at, found, 0.0).to(tl.float32)
wins = found & (best == best) & ((v > best) | (v != v) | (winner < 0))
best = tl.where(wins, v, best)
winner = tl.where(wins, t, winner)"""
_STORE_TOTAL = "tl.store(y + out, total.to(y.dtype.element_ty), wanted)"


@lowering("MaxPool")
def _max_pool(backend: Backend, node: Node, x: Value) -> Value | None:
    if not has_plain_floats(node):
        return None
    window = pool_window(node.attrs, x, node.outputs[0])
    if _is_global(window):
        return x.astype(FLOAT32).max(range(2, x.ndim), keepdims=True).astype(x.dtype)
    return _maxima(x, window)[0].moveaxis(-1, 1)


@lowering("onward.MaxPoolGradient")
def _max_pool_gradient(backend: Backend, node: Node, g: Value, x: Value, y: Value) -> Value | None:
    window: Window = node.attrs["window"]
    if not has_plain_floats(node):
        return None
    if _is_global(window):
        taps = constant(np.arange(window.taps).reshape(window.input), FLOAT32)
        maxima = op.Where(x.equal(y) | op.IsNaN(x), taps, window.taps)
        return op.Where(taps.equal(maxima.reduce("Min", range(2, x.ndim), keepdims=True)), g, 0)
    if (cast := x.made_by("Cast")) and x.dtype == FLOAT32 and cast.operands[0].dtype in KERNEL_FLOATS:
        (x,) = cast.operands  # mixed precision has widened it for the sake of g, and pools it as it was
    # `simplify` merges this with the forward pass's, so the winners are saved instead of x.
    winners = _maxima(x, window)[1]
    term = "tl.load(g + at, found, 0.0).to(tl.float32)"
    won = "tl.load(winners + at, found, 0).to(tl.int32) == tap"
    return _gradient("MaxPoolGradient", g, {"winners": winners}, window, f"tl.where({won}, {term}, 0.0)")


@lowering("AveragePool")
def _average_pool(backend: Backend, node: Node, x: Value) -> Value | None:
    if not has_plain_floats(node):
        return None
    window = pool_window(node.attrs, x, node.outputs[0])
    shares = constant(average_shares(window, node.attrs["count_include_pad"]).ravel(), FLOAT32)
    if _is_global(window):
        return (x.astype(FLOAT32).sum(range(2, x.ndim), keepdims=True) * shares).astype(x.dtype)
    (y,) = gather_pixels(
        "AveragePool",
        {"x": x.moveaxis(1, -1), "shares": shares},
        {"y": _image(x.dtype, x, window.output)},
        window.kernel,
        locate=_taps(window),
        start="total = zeros",
        step="total += tl.load(x + at, found, 0.0).to(tl.float32)",
        end=f"total *= tl.load(shares + row % {shares.size})\n{_STORE_TOTAL}",
    )
    return y.moveaxis(-1, 1)


@lowering("onward.AveragePoolGradient")
def _average_pool_gradient(backend: Backend, node: Node, g: Value) -> Value | None:
    window: Window = node.attrs["window"]
    if not has_plain_floats(node):
        return None
    shares = constant(average_shares(window, node.attrs["count_padding"]).ravel(), FLOAT32)
    if _is_global(window):
        return (g.astype(FLOAT32) * shares).astype(g.dtype).expand(node.outputs[0].shape)
    share = f"tl.load(shares + pixel % {shares.size}, inside, 0.0)"
    term = f"tl.load(g + at, found, 0.0).to(tl.float32) * {share}"
    return _gradient("AveragePoolGradient", g, {"shares": shares}, window, term)


def _is_global(window: Window) -> bool:
    """Whether one window is just the image. That is a reduction, which the loops fuse with its neighbours."""
    is_whole = window.kernel == window.input and not any(window.before) and max(window.dilations) == 1
    return is_whole and window.positions == 1 and window.taps < _MAX_EXACT_COUNT


def _image(dtype: DType, like: Value, sizes: Shape) -> TensorType:
    return TensorType(dtype, (like.shape[0], *sizes, like.shape[1]))


def _taps(window: Window) -> list[str]:
    steps = zip(window.strides, window.dilations, window.before, strict=True)
    return [f"j = i * {stride} + k * {dilation} - {before}" for stride, dilation, before in steps]


def _maxima(x: Value, window: Window) -> tuple[Value, ...]:
    """Channels-last: each window's maximum, and which of its taps that is."""
    tap_dtype = np.dtype(np.uint8) if window.taps < 256 else INT32
    return gather_pixels(
        "MaxPool",
        {"x": x.moveaxis(1, -1)},
        {"y": _image(x.dtype, x, window.output), "winners": _image(tap_dtype, x, window.output)},
        window.kernel,
        locate=_taps(window),
        start='best = zeros - float("inf")\nwinner = zeros.to(tl.int32) - 1',
        step=_KEEP_MAXIMUM,
        end="tl.store(y + out, best.to(y.dtype.element_ty), wanted)\n"
        "tl.store(winners + out, winner.to(winners.dtype.element_ty), wanted)",
    )


def _gradient(name: str, g: Value, others: dict[str, Value], window: Window, term: str) -> Value:
    """Sums `term` over the windows that read each pixel. It knows by which `tap` a window does."""
    trips, locate = [], []
    for axis, taps in enumerate(window.kernel):
        stride, dilation, before = window.strides[axis], window.dilations[axis], window.before[axis]
        reach = (taps - 1) * dilation
        trips.append(min(reach // stride + 1, window.output[axis]))
        # Counts back from the last window that starts at or before the pixel.
        locate.append(
            f"j = tl.minimum((i + {before}) // {stride}, {window.output[axis] - 1}) - k\n"
            f"distance = i + {before} - j * {stride}\n"
            f"inside = inside & (distance <= {reach}) & (distance % {dilation} == 0)\n"
            f"tap = {f'tap * {taps} + ' if axis else ''}distance // {dilation}"
        )
    (dx,) = gather_pixels(
        name,
        {"g": g.moveaxis(1, -1), **others},
        {"y": _image(g.dtype, g, window.input)},
        tuple(trips),
        locate=locate,
        start="total = zeros",
        step=f"total += {term}",
        end=_STORE_TOTAL,
    )
    return dx.moveaxis(-1, 1)
