"""Onward's ops that stop or scale a gradient, and those for the gradients of convolution and pooling."""

from onward.ir.builder import own_op
from onward.ir.ops.window import Window
from onward.ir.value import Value


def stop_gradient(x: Value) -> Value:
    return own_op("StopGradient", x.shape, x)


def scale_gradient(x: Value, factor: Value) -> Value:
    """`x` itself, but its gradient is multiplied by `factor`."""
    return own_op("ScaleGradient", x.shape, x, factor)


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
