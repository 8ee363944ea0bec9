"""Convolution and its two gradients as calls to cuDNN, channels-last."""

import math
from dataclasses import astuple, replace
from typing import Literal

from onward.backends.backend import Backend
from onward.backends.cuda.calls import Convolution, GpuKernel
from onward.backends.cuda.kernels.padding import zero_padded
from onward.backends.cuda.kernels.registry import lowering
from onward.backends.cuda.kernels.windows import has_plain_floats
from onward.ir import Node, Shape, TensorType, Value, Window
from onward.ir.ops.kernel import call_kernel
from onward.ir.ops.normalization import per_channel
from onward.ir.ops.window import conv_window

# Tensor cores read channels in vectors, so a first layer's few are filled up to a multiple of 4.
_FEW_CHANNELS, _CHANNEL_VECTOR = 8, 4
_Kind = Literal["forward", "input gradient", "weight gradient"]
# For each kind, where the images, the weights and the result are among its two operands and its output.
_BUFFERS = {"forward": (0, 1, 2), "input gradient": (2, 1, 0), "weight gradient": (1, 2, 0)}


@lowering("Conv")
def _forward(backend: Backend, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    window = conv_window(node.attrs, x, w, node.outputs[0])
    if not _suits_cudnn(node, window):
        return None
    y = _Layer(window, x.shape, w.shape).forward(x.moveaxis(1, -1), w.moveaxis(1, -1)).moveaxis(-1, 1)
    return y if bias is None else y + per_channel(bias, y)


@lowering("onward.ConvInputGradient")
def _input_gradient(backend: Backend, node: Node, g: Value, w: Value) -> Value | None:
    if not _suits_cudnn(node, node.attrs["window"]):
        return None
    layer = _Layer(node.attrs["window"], node.outputs[0].shape, w.shape)
    return layer.input_gradient(g.moveaxis(1, -1), w.moveaxis(1, -1)).moveaxis(-1, 1)


@lowering("onward.ConvWeightGradient")
def _weight_gradient(backend: Backend, node: Node, g: Value, x: Value) -> Value | None:
    if not _suits_cudnn(node, node.attrs["window"]):
        return None
    layer = _Layer(node.attrs["window"], x.shape, node.outputs[0].shape)
    return layer.weight_gradient(g.moveaxis(1, -1), x.moveaxis(1, -1)).moveaxis(-1, 1)


def _suits_cudnn(node: Node, window: Window) -> bool:
    is_known = node.outputs[0].static
    return has_plain_floats(node) and not is_known and window.rank <= 3 and min(window.before) >= 0


class _Layer:
    """Takes and returns channels-last tensors.

    cuDNN pads both ends of an axis alike. The padding that it cannot do is added to the images first.
    """

    def __init__(self, window: Window, images: Shape, weights: Shape) -> None:
        (batch, channels), filters = images[:2], weights[0]
        self._images = (batch, *window.input, channels)
        self._weights = (filters, *window.kernel, weights[1])
        self._result = (batch, *window.output, filters)
        self._window, self._before = _evenly_padded(window)
        is_dense = channels == weights[1]
        self._is_matmul = is_dense and window.taps == 1 and window.input == window.output
        self._is_matmul &= max(window.strides) == 1
        more = -channels % _CHANNEL_VECTOR if is_dense and channels < _FEW_CHANNELS else 0
        self._padded_images = (batch, *self._window.input, channels + more)
        self._padded_weights = (filters, *window.kernel, weights[1] + more)

    def forward(self, x: Value, w: Value) -> Value:
        if self._is_matmul and not (x.static and w.static):  # constant folding has no bfloat16 matmul
            return (_rows(x) @ _rows(w).mT).reshape(self._result)
        return self._call("forward", [self._pad_images(x), self._pad_weights(w)], self._result)

    def input_gradient(self, g: Value, w: Value) -> Value:
        if self._is_matmul and not (g.static and w.static):
            return (_rows(g) @ _rows(w)).reshape(self._images)
        dx = self._call("input gradient", [g, self._pad_weights(w)], self._padded_images)
        return _cropped(dx, (0, *self._before, 0), self._images)

    def weight_gradient(self, g: Value, x: Value) -> Value:
        """Never a matmul: its result is small and its sums are very long, which cuDNN is built to split."""
        dw = self._call("weight gradient", [g, self._pad_images(x)], self._padded_weights)
        return _cropped(dw, (0,) * dw.ndim, self._weights)

    def _pad_images(self, x: Value) -> Value:
        return zero_padded(x, self._before, self._padded_images)

    def _pad_weights(self, w: Value) -> Value:
        return zero_padded(w, (0,) * self._window.rank, self._padded_weights)

    def _call(self, kind: _Kind, operands: list[Value], shape: Shape) -> Value:
        window = self._window
        if window.rank == 1:  # cuDNN needs two axes
            fills = (1, 1, 1, 1, 1, 0, 0)
            window = Window(*((fill, *sizes) for fill, sizes in zip(fills, astuple(window), strict=True)))
        images = (self._images[0], self._padded_images[-1], *window.input)
        weights = (self._weights[0], self._padded_weights[-1], *window.kernel)
        call = Convolution(kind, _BUFFERS[kind], window, images, weights)
        kernel = GpuKernel(f"cuDNN {kind}", "", calls=(call,))
        return call_kernel(kernel, operands, [TensorType(operands[0].dtype, shape)])[0]


def _evenly_padded(window: Window) -> tuple[Window, Shape]:
    """An equal window over a larger input, and where in that the old input starts.

    Its padding is the same at both ends, and no window lies wholly in it.
    """
    sizes, pads = [], []
    for axis, size in enumerate(window.input):
        before, overhang = window.before[axis], window.overhang(axis)
        reach = (window.kernel[axis] - 1) * window.dilations[axis]
        most = overhang + window.strides[axis] - 1  # with more at the end, another window would fit
        pad = min(before, most, reach)
        sizes.append(size + before - pad + max(overhang - pad, 0))
        pads.append(pad)
    even = replace(window, input=tuple(sizes), before=tuple(pads), after=tuple(pads))
    return even, tuple(before - pad for before, pad in zip(window.before, pads, strict=True))


def _rows(x: Value) -> Value:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _cropped(x: Value, starts: Shape, shape: Shape) -> Value:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        x = x if size == x.shape[axis] else x.slice(axis, start, start + size)
    return x
