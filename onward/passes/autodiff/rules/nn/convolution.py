"""Convolution, in any number of dimensions. The two gradients are ops of their own, lowered by shape."""

import math
from typing import Any

import numpy as np

from onward.ir import Value, Window, array_of, constant, op
from onward.ir.ops.gradients import conv_input_gradient, conv_weight_gradient
from onward.ir.ops.window import conv_transpose_window, conv_window
from onward.passes.autodiff.registry import define


def _input(g: Value, y: Value, x: Value, w: Value, *_: Value, **attrs: Any) -> Value:
    return conv_input_gradient(g, w, conv_window(attrs, x, w, y), attrs["group"])


def _weight(g: Value, y: Value, x: Value, w: Value, *_: Value, **attrs: Any) -> Value:
    return conv_weight_gradient(g, x, conv_window(attrs, x, w, y), attrs["group"])


def _bias(g: Value, y: Value, *_: Value, **attrs: Any) -> Value:
    return g.sum([0, *range(2, g.ndim)])


define("Conv", _input, _weight, _bias)


def _trimmed(g: Value, window: Window) -> Value:
    """Drops the end of `g` that only the bias wrote to."""
    if g.shape[2:] == window.input:
        return g
    return op.Slice(g, [0] * window.rank, window.input, list(range(2, g.ndim)))


def _transposed_input(g: Value, y: Value, x: Value, w: Value, *_: Value, **attrs: Any) -> Value:
    window = conv_transpose_window(attrs, x, w, y)
    geometry = {"strides": window.strides, "dilations": window.dilations, "group": attrs["group"]}
    return op.Conv(_trimmed(g, window), w, pads=window.before + window.after, **geometry)


def _transposed_weight(g: Value, y: Value, x: Value, w: Value, *_: Value, **attrs: Any) -> Value:
    window = conv_transpose_window(attrs, x, w, y)
    return conv_weight_gradient(x, _trimmed(g, window), window, attrs["group"])


define("ConvTranspose", _transposed_input, _transposed_weight, _bias)


def _unravel(count: int, sizes: list[Value]) -> list[Value]:
    """The coordinates of the `count` elements of an array of `sizes`, along each axis."""
    rest = constant(np.arange(count), np.int64)
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(op.Mod(rest, size))
        rest = rest / size
    return coordinates[::-1]


def _col2im(g: Value, y: Value, x: Value, image: Value, block: Value, **attrs: Any) -> Value:
    """This is im2col. The indices are computed in the graph, since `block` may be known only at run time."""
    rank = y.ndim - 2
    strides, dilations = (attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = attrs.get("pads") or (0,) * 2 * rank
    padded = op.Pad(g, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]) if any(pads) else g
    sizes = padded.shape[2:]
    kernel = [block.take(axis) for axis in range(rank)]
    blocks = [(sizes[i] - 1 - (kernel[i] - 1) * dilations[i]) / strides[i] + 1 for i in range(rank)]
    taps, positions = _unravel(x.shape[1] // y.shape[1], kernel), _unravel(x.shape[2], blocks)
    sources = constant(0, np.int64)
    for i in range(rank):
        sources = sources * sizes[i] + taps[i].unsqueeze(1) * dilations[i] + positions[i] * strides[i]
    sources = constant(array_of(sources)) if sources.static else sources
    return padded.reshape((*y.shape[:2], math.prod(sizes))).take(sources, axis=2).reshape(x.shape)


define("Col2Im", _col2im)
