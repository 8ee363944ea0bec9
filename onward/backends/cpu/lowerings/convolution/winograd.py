"""Winograd's minimal filtering with generated transforms (winograd.h), around one batched matmul.

The three linear maps are those of the portable lowering, applied along one axis at a time. The gradients are
their adjoints, so the forward pass and both gradients share the transformed operands.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS, arguments, round_up, source_of
from onward.backends.cpu.lowerings.convolution.geometry import Convolution
from onward.backends.cpu.lowerings.matmul.kernel import Layout, Matrices, call_matmul
from onward.backends.portable.winograd import Tiling, tilings_of
from onward.ir import Array, Shape, TensorType, Value, Window
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.types import FLOAT32

# The cost of writing a transformed element and reading it back, in multiplications.
_TRAFFIC = 40


@dataclass(frozen=True)
class _Points:
    """One operand: how its images are cut into tiles, and where the tiles lie once they are transformed."""

    conv: Convolution
    images: int
    channels: int
    tiles: Window
    transforms: Sequence[Array]  # along each axis

    @property
    def count(self) -> int:
        return len(self.transforms[0]) * len(self.transforms[1])

    @property
    def rows(self) -> int:
        return self.images * self.tiles.positions

    @property
    def strides(self) -> tuple[int, int]:
        """The strides of tiles and of points. An odd number of cache lines avoids conflict misses."""
        return self.channels, round_up(self.rows * self.channels, 16) | 16

    @property
    def size(self) -> int:
        return self.count * self.strides[1]

    @property
    def layout(self) -> Layout:
        """[points, tiles, channels]"""
        tile, point = self.strides
        return Layout.of([(self.count, point)], [(self.rows, tile)], [(self.channels, 1)])

    def of(self, images: Value) -> Matrices:
        return Matrices(self._transformed(images, (self.size,), to_points=True), self.layout)

    def interpolated(self, a: Matrices, b: Matrices, shape: Shape) -> Value:
        """The adjoint of `of`, applied to `a @ b`."""
        products = call_matmul(self.conv.machine, a, b, self.layout, (self.size,))
        return self._transformed(products, shape, to_points=False)

    def _transformed(self, x: Value, shape: Shape, *, to_points: bool) -> Value:
        machine, tiles = self.conv.machine, self.tiles
        down, across = (matrix if to_points else matrix.T for matrix in self.transforms)
        definitions = (
            f'#include "vector.h"\n#define TO_POINTS {int(to_points)}\n'
            f"enum {{ HEIGHT_AFTER = {len(down)}, HEIGHT_BEFORE = {len(down.T)} }};\n"
            f"enum {{ WIDTH_AFTER = {len(across)}, WIDTH_BEFORE = {len(across.T)} }};\n"
            f"{_linear_map('down', down)}{_linear_map('across', across)}"
        )
        parts = (
            1 if self.images >= 4 * machine.threads else min(machine.threads, self.channels // machine.lanes)
        )
        overlaps = not to_points and tiles.kernel != tiles.strides and tiles.positions > 1
        sizes = self.images, tiles.pixels, self.channels, tiles.positions, *self.strides, parts, overlaps
        kernel = Kernel("Winograd transform", source_of("ops/winograd.h", machine, definitions))
        return call_kernel(kernel, [arguments(*sizes, tiles.sources().T), x], [TensorType(FLOAT32, shape)])[0]


class Winograd:
    def __init__(self, conv: Convolution, tiling: Tiling) -> None:
        self.conv = conv
        of_input, of_kernel, of_output = tiling.along_axes()
        kernel = conv.window.kernel
        whole_kernel = Window(kernel, (1, 1), kernel, kernel, (1, 1), (0, 0), (0, 0))
        self._x = _Points(conv, conv.batch, conv.channels, tiling.input_tiles, of_input)
        self._w = _Points(conv, conv.filters, conv.channels, whole_kernel, of_kernel)
        self._y = _Points(conv, conv.batch, conv.filters, tiling.output_tiles, of_output)

    @property
    def cost(self) -> float:
        sizes = [operand.size for operand in (self._x, self._w, self._y)]
        multiplications = self._x.count * self._x.rows * self.conv.channels * self.conv.filters
        return multiplications + _TRAFFIC * sum(sizes) if max(sizes) < MAX_ELEMENTS else np.inf

    def forward(self, x: Value, w: Value) -> Value:
        return self._y.interpolated(
            self._x.of(x), self._w.of(self.conv.by_taps(w)).mT, self.conv.output_shape
        )

    def input_gradient(self, g: Value, w: Value) -> Value:
        return self._x.interpolated(self._y.of(g), self._w.of(self.conv.by_taps(w)), self.conv.input_shape)

    def weight_gradient(self, g: Value, x: Value) -> Value:
        shape = (self.conv.filters, self.conv.window.taps, self.conv.channels)
        return self.conv.from_taps(self._w.interpolated(self._y.of(g).mT, self._x.of(x), shape))


def cheapest_winograd(conv: Convolution) -> Winograd | None:
    """None unless it clearly beats a direct convolution. That depends on the shapes alone."""
    if conv.groups > 1 or min(conv.channels, conv.filters) < conv.machine.lanes:
        return None
    algorithms = [Winograd(conv, tiling) for tiling in tilings_of(conv.window)]
    best = min(algorithms, key=lambda algorithm: algorithm.cost, default=None)
    return best if best and best.cost < 0.9 * conv.multiplications else None


def _linear_map(name: str, matrix: Array) -> str:
    lines = []
    for i, row in enumerate(matrix):
        terms = [f"x[{j}] * {float(np.float32(c))!r}f" for j, c in enumerate(row) if abs(c) > 1e-9]
        lines.append(f"    y[{i}] = {' + '.join(terms)};\n")
    return f"INLINE void {name}(f32v *y, const f32v *x) {{\n{''.join(lines)}}}\n"
