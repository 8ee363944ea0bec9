"""Convolution and its gradients by im2col and one large matmul, or by Winograd's algorithm."""

import numpy as np

from onward.backends.backend import Backend
from onward.backends.portable import im2col, small_batch, winograd
from onward.backends.portable.im2col import batch_first, batch_last
from onward.backends.portable.registry import lowering
from onward.ir import Node, Value, Window
from onward.ir.ops.gradients import conv_input_gradient
from onward.ir.ops.indexing import padded
from onward.ir.ops.normalization import per_channel
from onward.ir.ops.window import PADDING, conv_transpose_window, conv_window
from onward.ir.types import FLOAT32


def _grouped(x: Value, group: int, rows: int) -> Value:
    """[group, rows, the rest], or a plain matrix for one group."""
    matrix = (rows, x.size // max(group * rows, 1))
    return x.reshape(matrix if group == 1 else (group, *matrix))


def _patches(x: Value, window: Window, group: int) -> Value:
    return _grouped(im2col.unfold(batch_last(x), window), group, x.shape[1] // group * window.taps)


def _tiling(window: Window, group: int, w: Value, batch: int) -> winograd.Tiling | None:
    if group > 1 or w.dtype != FLOAT32:
        return None
    return winograd.choose_tiling(window, w.shape[1], w.shape[0], batch)


@lowering("Conv")
def _forward(backend: Backend, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    y, group = node.outputs[0], node.attrs["group"]
    window = conv_window(node.attrs, x, w, y)
    if small_batch.suits(window, group, w, x.shape[0]):
        return None
    if tiling := _tiling(window, group, w, x.shape[0]):
        product = winograd.forward(tiling, batch_last(x), w)
    else:
        product = _grouped(w, group, w.shape[0] // group) @ _patches(x, window, group)
    result = batch_first(product, y.shape)
    return result if bias is None else result + bias.reshape((-1, *(1,) * window.rank))


@lowering("ConvTranspose")
def _conv_transpose(backend: Backend, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    """This is a convolution's input gradient, so it gets the same fast lowerings."""
    y = node.outputs[0]
    window = conv_transpose_window(node.attrs, x, w, y)
    result = conv_input_gradient(x, w, window, node.attrs["group"])
    result = padded(result, {axis: (0, y.shape[axis] - result.shape[axis]) for axis in range(2, y.ndim)})
    return result if bias is None else result + per_channel(bias, result)


@lowering("onward.ConvWeightGradient")
def _weight_gradient(backend: Backend, node: Node, g: Value, x: Value) -> Value:
    window, group = node.attrs["window"], node.attrs["group"]
    suits = small_batch.suits(window, group, node.outputs[0], x.shape[0])
    if suits and (found := small_batch.weight_gradient(g, x, window, group)) is not None:
        return found.reshape(node.outputs[0].shape)
    if tiling := _tiling(window, group, node.outputs[0], x.shape[0]):
        return winograd.weight_gradient(tiling, batch_last(g), batch_last(x)).reshape(node.outputs[0].shape)
    rows = _grouped(batch_last(g), group, g.shape[1] // group)
    return (rows @ _patches(x, window, group).mT).reshape(node.outputs[0].shape)


@lowering("onward.ConvInputGradient")
def _input_gradient(backend: Backend, node: Node, g: Value, w: Value) -> Value:
    window, group = node.attrs["window"], node.attrs["group"]
    suits = small_batch.suits(window, group, w, g.shape[0])
    if suits and (found := small_batch.input_gradient(g, w, window, group)) is not None:
        return found
    if tiling := _tiling(window, group, w, g.shape[0]):
        return batch_first(winograd.input_gradient(tiling, batch_last(g), w), node.outputs[0].shape)
    as_convolution = window.pixels <= 1.25 * window.positions and window.taps > 1
    form = _convolve_backward if as_convolution else _multiply_then_fold
    return batch_first(form(batch_last(g), w, window, group), node.outputs[0].shape)


def _convolve_backward(g: Value, w: Value, window: Window, group: int) -> Value:
    """Gathers, for each pixel and tap, the output that read it. The matmul has a column for each pixel."""
    taps, positions, pixels = window.reads()
    readers = np.full((window.taps, window.pixels), PADDING)
    readers[taps, pixels] = positions
    filters, channels = w.shape[0] // group, w.shape[1]
    swapped = w.reshape((group, filters, channels, window.taps)).transpose((0, 2, 1, 3))
    patches = _grouped(im2col.pick(g, readers.ravel()), group, filters * window.taps)
    return _grouped(swapped, group, channels) @ patches


def _multiply_then_fold(g: Value, w: Value, window: Window, group: int) -> Value:
    """A matmul with a column for each output gives the patches' gradients, and col2im adds them up."""
    table = im2col.readers_of(window.sources().ravel(), window.pixels)
    if (table == PADDING).any():
        # A zero column in `g` gives the table zeros to point at, which saves a copy of the matmul's result.
        g = im2col.with_spare_position(g)
        table = np.where(table == PADDING, window.positions, table + table // window.positions)
    filters = w.shape[0] // group
    entries = _grouped(w, group, filters).mT @ _grouped(g, group, filters)
    entries = entries.reshape((w.shape[1] * group, window.taps * g.shape[1], g.shape[2]))
    return im2col.sum_picks(entries, table)
