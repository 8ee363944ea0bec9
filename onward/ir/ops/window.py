"""The geometry that convolution and pooling share: a window that slides over the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onward.errors import ShapeError
from onward.ir.types import Array, Shape
from onward.ir.value import Value

PADDING = -1


@dataclass(frozen=True)
class Window:
    """Output position `p` reads, with tap `k`, input position `p * stride + k * dilation - before`.

    A *tap* is one element of the kernel, and a *pixel* is one position of the input.
    """

    input: Shape
    output: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape  # the stated padding; with `ceil_mode` the last window may reach past it

    @classmethod
    def of(cls, attrs: Mapping[str, Any], input: Shape, output: Shape, kernel: Shape) -> Window:
        """The window of a `Conv` or pooling node, from its attributes and its spatial sizes."""
        rank = len(kernel)
        strides = attrs.get("strides") or (1,) * rank
        dilations = attrs.get("dilations") or (1,) * rank
        mode = attrs.get("auto_pad", "NOTSET")
        pads = attrs.get("pads") if mode == "NOTSET" else None
        if mode.startswith("SAME"):
            totals = [
                max((output[i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - input[i], 0)
                for i in range(rank)
            ]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            pads = (*less, *more) if mode == "SAME_UPPER" else (*more, *less)
        pads = pads or (0,) * 2 * rank
        return cls(input, output, kernel, strides, dilations, pads[:rank], pads[rank:])

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def positions(self) -> int:
        return math.prod(self.output)

    @property
    def pixels(self) -> int:
        return math.prod(self.input)

    def span(self, axis: int) -> int:
        """The length from the first tap of the first window to the last tap of the last, along one axis."""
        last_start = (self.output[axis] - 1) * self.strides[axis]
        return last_start + (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def overhang(self, axis: int) -> int:
        """How far the last window ends beyond the input. It is negative if the window ends before it."""
        return self.span(axis) - self.before[axis] - self.input[axis]

    def coordinates(self, axis: int) -> Array:
        """[kernel, output]: the input coordinate that is read along one axis, in or out of range."""
        taps = np.arange(self.kernel[axis])[:, None] * self.dilations[axis]
        return np.asarray(taps + np.arange(self.output[axis]) * self.strides[axis] - self.before[axis])

    def sources(self) -> Array:
        """[taps, positions]: the flat input position that is read, or PADDING."""
        flat: Array = np.zeros((1,) * 2 * self.rank, np.int64)
        inside: Array = np.ones_like(flat, bool)
        for axis, size in enumerate(self.input):
            shape = [1] * 2 * self.rank
            shape[axis], shape[self.rank + axis] = self.kernel[axis], self.output[axis]
            coordinates = self.coordinates(axis).reshape(shape)
            flat = flat * size + coordinates
            inside = inside & (coordinates >= 0) & (coordinates < size)
        return np.where(inside, flat, PADDING).reshape(self.taps, self.positions)

    def reads(self) -> tuple[Array, Array, Array]:
        """The tap, the output position and the input pixel of every read that is not of padding."""
        sources = self.sources()
        taps, positions = np.nonzero(sources != PADDING)
        return taps, positions, sources[taps, positions]


def conv_window(attrs: Mapping[str, Any], x: Value, w: Value, y: Value) -> Window:
    return Window.of(attrs, x.shape[2:], y.shape[2:], w.shape[2:])


def pool_window(attrs: Mapping[str, Any], x: Value, y: Value) -> Window:
    return Window.of(attrs, x.shape[2:], y.shape[2:], attrs["kernel_shape"])


def conv_transpose_window(attrs: Mapping[str, Any], x: Value, w: Value, y: Value) -> Window:
    """The window of the convolution whose input gradient a `ConvTranspose` node computes.

    It leaves out the end of `y` if that lies a whole stride or more beyond the last window.
    """
    window = Window.of(attrs, y.shape[2:], x.shape[2:], w.shape[2:])
    extras = attrs.get("output_padding") or (0,) * window.rank
    sizes, before, after = [], [], []
    for axis, size in enumerate(window.input):
        span = window.span(axis)
        start = window.before[axis]
        if "output_shape" in attrs or attrs["auto_pad"].startswith("SAME"):
            total = max(span + extras[axis] - size, 0)
            start = total // 2 if attrs["auto_pad"] == "SAME_UPPER" else total - total // 2
        sizes.append(min(size, span - start + window.strides[axis] - 1))
        before.append(start)
        after.append(max(span - start - size, 0))
    if "output_shape" in attrs and tuple(sizes) != window.input:
        raise ShapeError(f"a ConvTranspose of {x.type} cannot fill its output_shape {list(window.input)}")
    return replace(window, input=tuple(sizes), before=tuple(before), after=tuple(after))
