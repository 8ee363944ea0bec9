"""Convolution on the native target: channels-last, with the algorithm that suits each shape."""

import math

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS
from onward.backends.cpu.lowerings.convolution.choice import choose
from onward.backends.cpu.lowerings.convolution.direct import padded_sizes
from onward.backends.cpu.lowerings.convolution.geometry import Convolution
from onward.backends.cpu.lowerings.onednn import Kind
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.ir import Node, Shape, Value, Window
from onward.ir.ops.normalization import per_channel
from onward.ir.ops.window import conv_window
from onward.ir.types import FLOAT32


@lowering("Conv")
def _forward(machine: Machine, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    window = conv_window(node.attrs, x, w, node.outputs[0])
    if not (conv := _described(machine, node, window, x.shape, w.shape)):
        return None
    algorithm, (x, w) = choose(conv, Kind.FORWARD, x, w)
    y = algorithm.forward(x.moveaxis(1, -1), w).moveaxis(-1, 1)
    return y if bias is None else y + per_channel(bias, y)


@lowering("onward.ConvInputGradient")
def _input_gradient(machine: Machine, node: Node, g: Value, w: Value) -> Value | None:
    if not (conv := _described(machine, node, node.attrs["window"], g.shape, w.shape)):
        return None
    algorithm, (g, w) = choose(conv, Kind.INPUT_GRADIENT, g, w)
    return algorithm.input_gradient(g.moveaxis(1, -1), w).moveaxis(-1, 1)


@lowering("onward.ConvWeightGradient")
def _weight_gradient(machine: Machine, node: Node, g: Value, x: Value) -> Value | None:
    if not (conv := _described(machine, node, node.attrs["window"], g.shape, node.outputs[0].shape)):
        return None
    algorithm, (g, x) = choose(conv, Kind.WEIGHT_GRADIENT, g, x)
    return algorithm.weight_gradient(g.moveaxis(1, -1), x.moveaxis(1, -1))


def _described(
    machine: Machine, node: Node, window: Window, images: Shape, weights: Shape
) -> Convolution | None:
    """The convolution's sizes, or None if the kernels cannot compute it."""
    y, groups = node.outputs[0], node.attrs["group"]
    if y.dtype != FLOAT32 or y.static or min(*images, *weights, *window.input, *window.output) < 1:
        return None
    conv = Convolution(machine, window, images[0], groups, weights[1] * groups, weights[0])
    pixels = max(math.prod(padded_sizes(window)), window.positions * window.taps)
    sizes = conv.batch * pixels * conv.channels, math.prod(conv.output_shape), math.prod(weights)
    return conv if max(sizes) < MAX_ELEMENTS else None
