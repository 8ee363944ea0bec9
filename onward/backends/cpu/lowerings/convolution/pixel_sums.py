"""Sums over listed pixels (pixel_sums.h), and the depthwise convolution that is made of them."""

from dataclasses import dataclass

import numpy as np

from onward.backends.cpu.lowerings.calls import arguments, source_of
from onward.backends.cpu.lowerings.convolution.geometry import Convolution
from onward.backends.cpu.machine import Machine
from onward.ir import Array, Shape, TensorType, Value
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.types import FLOAT32

# A weight gradient is summed in registers over this many positions, whose pixels stay in the cache.
_RUN = 32
_WORTH_THREADS = 1 << 15


def sum_pixels(
    machine: Machine,
    x: Value,
    sources: Array,
    targets: Array,
    shape: Shape,
    factors: tuple[Value, Array] | None = None,
) -> Value:
    """Adds pixel `sources[i]` of each image to pixel `targets[i]` of a result of `shape`.

    `factors` is [rows, channels], and the row that scales each term.
    """
    lists = int(np.prod(shape[1:-1]))
    fields = (lists, factors is not None, 0, 0, _parts(machine, x, sources))
    tables = _lists(targets, lists, sources, factors[1] if factors else sources[:0])
    return _call(machine, [x, factors[0]] if factors else [x], fields, tables, shape)


@dataclass(frozen=True)
class Depthwise:
    conv: Convolution

    def forward(self, x: Value, w: Value) -> Value:
        taps, positions, pixels = self.conv.window.reads()
        return sum_pixels(self.conv.machine, x, pixels, positions, self.conv.output_shape, (_rows(w), taps))

    def input_gradient(self, g: Value, w: Value) -> Value:
        taps, positions, pixels = self.conv.window.reads()
        return sum_pixels(self.conv.machine, g, positions, pixels, self.conv.input_shape, (_rows(w), taps))

    def weight_gradient(self, g: Value, x: Value) -> Value:
        machine, window = self.conv.machine, self.conv.window
        taps, positions, pixels = self.conv.window.reads()
        lists, parts = -(-window.positions // _RUN) * window.taps, _parts(machine, x, pixels)
        tables = _lists(positions // _RUN * window.taps + taps, lists, pixels, positions)
        fields = (lists, True, window.positions, window.taps, parts)
        totals = _call(machine, [x, g], fields, tables, (parts, window.taps, self.conv.channels))
        return totals.sum(0).mT.reshape(self.conv.weight_shape)


def _rows(w: Value) -> Value:
    return w.reshape((w.shape[0], -1)).mT


def _parts(machine: Machine, x: Value, entries: Array) -> int:
    return machine.threads if x.shape[0] * len(entries) * x.shape[-1] > _WORTH_THREADS else 1


def _lists(owners: Array, count: int, sources: Array, factors: Array) -> tuple[Array, ...]:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(count + 1))
    return starts, sources[order], factors[order] if len(factors) else factors


def _call(
    machine: Machine, operands: list[Value], fields: tuple[int, ...], tables: tuple[Array, ...], shape: Shape
) -> Value:
    images, channels = operands[0].shape[0], shape[-1]
    sizes = arguments(images, operands[0].size // images // channels, channels, *fields, *tables)
    kernel = Kernel("pixel sums", source_of("ops/pixel_sums.h", machine))
    return call_kernel(kernel, [sizes, *operands], [TensorType(FLOAT32, shape)])[0]
