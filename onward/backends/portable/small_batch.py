"""Convolutions of a few large images, where im2col with the batch last would copy single elements."""

from onward.backends.portable.im2col import pick
from onward.ir import Value, Window, op
from onward.ir.ops.indexing import flipped
from onward.ir.types import FLOAT32

_MAX_ROWS = 8
# A run is what im2col copies in one piece. From this many multiplications for each, its cost is negligible.
_MULTIPLIES_PER_RUN = 512
# Fewer runs take some tens of microseconds, which is not worth a change of layout between layers.
_MIN_RUNS = 1 << 13


def suits(window: Window, group: int, w: Value, batch: int) -> bool:
    runs = group * w.shape[1] * window.taps * window.positions
    gather_is_costly = batch * w.shape[0] // group < _MULTIPLIES_PER_RUN and runs >= _MIN_RUNS
    return 0 < batch <= _MAX_ROWS and w.dtype == FLOAT32 and window.rank <= 3 and gather_is_costly


def input_gradient(g: Value, w: Value, window: Window, group: int) -> Value | None:
    """Uses ONNX Runtime's Conv or ConvTranspose. Returns None for a window that they cannot express."""
    reach = [(size - 1) * dilation for size, dilation in zip(window.kernel, window.dilations, strict=True)]
    beyond = [window.overhang(axis) for axis in range(window.rank)]
    pads = [far - pad for far, pad in zip(reach * 2, (*window.before, *beyond), strict=True)]
    if set(window.strides) == {1} and min(pads) >= 0:
        return op.Conv(g, _flipped_kernel(w, group), pads=pads, dilations=window.dilations, group=group)
    if min(window.before) < 0 or any(-end >= step for end, step in zip(beyond, window.strides, strict=True)):
        return None
    return op.ConvTranspose(
        g,
        w,
        pads=[*window.before, *(max(end, 0) for end in beyond)],
        output_padding=[max(-end, 0) for end in beyond],
        strides=window.strides,
        dilations=window.dilations,
        group=group,
    )


def _flipped_kernel(w: Value, group: int) -> Value:
    """The kernel mirrored, with filters and channels swapped."""
    filters, channels, *kernel = w.shape
    flat = w.reshape((group, filters // group, channels, -1))
    return flipped(flat, 3).transpose((0, 2, 1, 3)).reshape((group * channels, filters // group, *kernel))


def weight_gradient(g: Value, x: Value, window: Window, group: int) -> Value | None:
    """im2col with the channels last. Returns None unless there is one group, or the layer is depthwise."""
    (batch, filters), channels = g.shape[:2], x.shape[1]
    if group > 1 and not group == channels == filters:
        return None
    rows = batch * window.positions
    pixels = x.reshape((batch, channels, window.pixels)).mT
    patches = pick(pixels, window.sources().T.ravel()).reshape((rows, window.taps, channels))
    g = g.reshape((batch, filters, window.positions)).mT.reshape((rows, filters))
    if group > 1:
        return (patches * g.unsqueeze(1)).sum(0).mT
    return (g.mT @ patches.reshape((rows, -1))).reshape((filters, window.taps, channels)).mT
