"""Onward's ops that stop or scale a gradient, and those for the gradients of convolution and pooling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onward.errors import ShapeError
from onward.ir.builder import own_op
from onward.ir.ops.window import Window
from onward.ir.value import Value

# Its operand, marked so that what is computed from it is not merged with an earlier twin.
AGAIN = "onward.Again"


def stop_gradient(x: Value) -> Value:
    return own_op("StopGradient", x.shape, x)


def scale_gradient(x: Value, factor: Value) -> Value:
    """`x` itself, but its gradient is multiplied by `factor`."""
    return own_op("ScaleGradient", x.shape, x, factor)


def conv_window(attrs: Mapping[str, Any], x: Value, w: Value, y: Value) -> Window:
    return Window.of(attrs, x.shape[2:], y.shape[2:], w.shape[2:])


def pool_window(attrs: Mapping[str, Any], x: Value, y: Value) -> Window:
    return Window.of(attrs, x.shape[2:], y.shape[2:], attrs["kernel_shape"])


def conv_input_gradient(g: Value, w: Value, window: Window, group: int) -> Value:
    shape = (g.shape[0], w.shape[1] * group, *window.input)
    return own_op("ConvInputGradient", shape, g, w, window=window, group=group)


def conv_weight_gradient(g: Value, x: Value, window: Window, group: int) -> Value:
    shape = (g.shape[1], x.shape[1] // group, *window.kernel)
    return own_op("ConvWeightGradient", shape, g, x, window=window, group=group)


def max_pool_gradient(g: Value, x: Value, y: Value, window: Window) -> Value:
    return own_op("MaxPoolGradient", x.shape, g, x, y, window=window)


def average_pool_gradient(g: Value, window: Window, count_padding: bool) -> Value:
    shape = (*g.shape[:2], *window.input)
    return own_op("AveragePoolGradient", shape, g, window=window, count_padding=count_padding)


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
