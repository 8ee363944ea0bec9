"""im2col and col2im as gathers, with the batch as the last axis.

An image is [channels, pixels, batch] here. Every copy then moves a whole run of `batch` elements however few
the channels are, and the weights enter the matmul in the layout that ONNX stores them in.
"""

import numpy as np

from onward.ir import Array, Shape, TensorType, Value, Window, full, op
from onward.ir.ops.window import PADDING


def batch_last(x: Value) -> Value:
    """[batch, channels, *spatial] -> [channels, pixels, batch]"""
    pixels = int(np.prod(x.shape[2:]))
    return x.moveaxis(0, -1).reshape((x.shape[1], pixels, x.shape[0]))


def batch_first(x: Value, shape: Shape) -> Value:
    """The inverse of `batch_last`, for a result of `shape`."""
    return x.reshape((*shape[1:], shape[0])).moveaxis(-1, 0)


def pick(x: Value, indices: Array, fill: float = 0) -> Value:
    """[channels, n, batch] -> [channels, len(indices), batch], with `fill` where an index is PADDING."""
    count = x.shape[1]
    if np.array_equal(indices, np.arange(count)):
        return x
    if (indices == PADDING).any():
        x = with_spare_position(x, fill)
    return x.take(np.where(indices == PADDING, count, indices).astype(np.int32), axis=1)


def with_spare_position(x: Value, fill: float = 0) -> Value:
    return op.Concat(x, full(TensorType(x.dtype, (x.shape[0], 1, x.shape[2])), fill), axis=1)


def unfold(x: Value, window: Window, fill: float = 0) -> Value:
    """im2col: [channels, pixels, batch] -> [channels, taps, positions * batch]"""
    channels, _, batch = x.shape
    return pick(x, window.sources().ravel(), fill).reshape((channels, window.taps, window.positions * batch))


def readers_of(sources: Array, pixels: int) -> Array:
    """Inverts a table of sources. [most readers, pixels]: the entries that read each pixel, then PADDING."""
    (entries,) = np.nonzero(sources != PADDING)
    entries = entries[np.argsort(sources[entries], kind="stable")]
    counts = np.bincount(sources[entries], minlength=pixels)
    ranks = np.arange(len(entries)) - np.repeat(np.cumsum(counts) - counts, counts)
    table = np.full((max(counts.max(initial=0), 1), pixels), PADDING)
    table[ranks, sources[entries]] = entries
    return table


def sum_picks(x: Value, table: Array) -> Value:
    """[channels, n, batch] -> [channels, pixels, batch]: adds up what each column of `table` names."""
    channels, _, batch = x.shape
    terms, pixels = table.shape
    picked = pick(x, table.ravel())
    if terms > 1:
        picked = picked.reshape((channels, terms, pixels * batch)).sum(1)
    return picked.reshape((channels, pixels, batch))


def fold(patches: Value, window: Window, batch: int) -> Value:
    """col2im, the adjoint of `unfold`: adds every patch entry to the pixel that it was read from."""
    entries = patches.reshape((patches.shape[0], window.taps * window.positions, batch))
    return sum_picks(entries, readers_of(window.sources().ravel(), window.pixels))
