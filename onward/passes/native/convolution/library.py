"""Convolution by oneDNN, which chooses the layout of the weights."""

from dataclasses import dataclass

from onward.ir import Shape, Value
from onward.passes.native.convolution.geometry import Convolution
from onward.passes.native.onednn import Kind, Tensor, call

_CHANNEL_BLOCK = 16


@dataclass(frozen=True)
class Library:
    conv: Convolution

    def forward(self, x: Value, w: Value) -> Value:
        shape = self.conv.output_shape
        tensors = _image(x.shape), self._weights(), _image(shape)
        return call(self.conv.machine, Kind.FORWARD, [x, w], tensors, shape, self.conv.window)

    def input_gradient(self, g: Value, w: Value) -> Value:
        shape = self.conv.input_shape
        tensors = _image(g.shape), self._weights(), _image(shape)
        return call(self.conv.machine, Kind.INPUT_GRADIENT, [g, w], tensors, shape, self.conv.window)

    def weight_gradient(self, g: Value, x: Value) -> Value:
        tensors = _image(g.shape), _image(x.shape), self._weights()
        return call(
            self.conv.machine, Kind.WEIGHT_GRADIENT, [g, x], tensors, self.conv.weight_shape, self.conv.window
        )

    def _weights(self) -> Tensor:
        (filters, *rest), groups = self.conv.weight_shape, self.conv.groups
        return Tensor.stored(
            (groups, filters // groups, *rest) if groups > 1 else (filters, *rest), is_free=True
        )


def suits_library(conv: Convolution, kind: Kind, *, bfloat16: bool = False) -> bool:
    """oneDNN has fast kernels for up to three axes, as long as each window reaches into the image."""
    window = conv.window
    if kind == Kind.WEIGHT_GRADIENT and _spoils_weight_gradient(conv, bfloat16=bfloat16):
        return False
    reach = [(size - 1) * dilation for size, dilation in zip(window.kernel, window.dilations, strict=True)]
    pads = zip(window.before + window.after, reach * 2, strict=True)
    return window.rank <= 3 and all(0 <= pad <= most for pad, most in pads)


def _spoils_weight_gradient(conv: Convolution, *, bfloat16: bool) -> bool:
    window, strided = conv.window, max(conv.window.strides) > 1
    # It writes past a workspace: https://github.com/uxlfoundation/oneDNN/issues/6035
    if window.taps == 1 and strided and conv.channels // conv.groups % _CHANNEL_BLOCK:
        return True
    # For some of these, version 3.2 adds up memory that it never wrote (seen on an emulated processor).
    return bfloat16 and (window.rank == 3 or (strided and window.output[-1] == 1))


def _image(shape: Shape) -> Tensor:
    return Tensor.stored(shape, (0, len(shape) - 1, *range(1, len(shape) - 1)))
