"""Convolutions of a few large images, where a gather with the batch last would copy single elements."""

from onward.backends.portable.im2col import pick
from onward.ir import Value, Window, op
from onward.ir.types import FLOAT32

_MOST_ROWS = 8
# With this many products for each run that is gathered, the gather hardly counts.
_PRODUCTS_A_RUN = 512
# Fewer runs take some tens of microseconds, which is not worth a change of layout between layers.
_FEWEST_RUNS = 1 << 13


def suits(window: Window, group: int, w: Value, batch: int) -> bool:
    runs = group * w.shape[1] * window.taps * window.positions
    gathers_count = batch * w.shape[0] // group < _PRODUCTS_A_RUN and runs >= _FEWEST_RUNS
    return 0 < batch <= _MOST_ROWS and w.dtype == FLOAT32 and window.rank <= 3 and gathers_count


def input_gradient(g: Value, w: Value, window: Window, group: int) -> Value | None:
    """By the runtime's own kernels. None for a window that they cannot express."""
    reach = [(size - 1) * dilation for size, dilation in zip(window.kernel, window.dilations, strict=True)]
    # How far the last window ends beyond the input, or before its end if negative.
    beyond = [window.span(axis) - window.before[axis] - window.input[axis] for axis in range(window.rank)]
    pads = [far - pad for far, pad in zip(reach * 2, (*window.before, *beyond), strict=True)]
    if set(window.strides) == {1} and min(pads) >= 0:
        return op.Conv(g, _turned(w, group), pads=pads, dilations=window.dilations, group=group)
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


def _turned(w: Value, group: int) -> Value:
    """The kernel mirrored, with filters and channels swapped."""
    filters, channels, *kernel = w.shape
    flat = w.reshape((group, filters // group, channels, -1))
    mirrored = flat.slice(3, -1, -flat.shape[3] - 1, -1)
    return mirrored.transpose((0, 2, 1, 3)).reshape((group * channels, filters // group, *kernel))


def weight_gradient(g: Value, x: Value, window: Window, group: int) -> Value | None:
    """With the channels last, so that a gather copies runs of them. Only for one group, or one a channel."""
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
