"""One convolution's sizes."""

import math
from dataclasses import dataclass

from onward.backends.cpu.machine import Machine
from onward.ir import Shape, Value, Window


@dataclass(frozen=True)
class Convolution:
    machine: Machine
    window: Window
    batch: int
    groups: int
    channels: int  # of all groups together, as are the filters
    filters: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters > 1

    @property
    def multiplications(self) -> int:
        """The number of multiplications in a direct convolution."""
        return self.batch * self.window.positions * math.prod(self.weight_shape)

    @property
    def input_shape(self) -> Shape:
        return (self.batch, *self.window.input, self.channels)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, *self.window.output, self.filters)

    @property
    def weight_shape(self) -> Shape:
        return (self.filters, self.channels // self.groups, *self.window.kernel)

    def by_taps(self, w: Value) -> Value:
        """ONNX's weights as [filters, taps, channels of a group]."""
        return w.reshape((*w.shape[:2], self.window.taps)).mT

    def from_taps(self, w: Value) -> Value:
        swapped = w.reshape((self.filters, self.window.taps, -1))
        return (swapped if 1 in swapped.shape[1:] else swapped.mT).reshape(self.weight_shape)
