"""Stride-1 convolution in two dimensions by Winograd's minimal filtering, as gathers and matmuls.

Tiles of the input and the kernel are evaluated at a few points, multiplied there, and interpolated back.
The gradients are the adjoints of the same three linear maps.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from onward.backends.portable.im2col import readers_of
from onward.ir import Array, TensorType, Value, Window, constant, full, op
from onward.ir.ops.window import PADDING

# With infinity these make up to eight. More points, or larger ones, lose too many digits in float32.
_POINTS = (0, 1, -1, 0.5, -2, -0.5, 2)
_TILES = (2, 3, 4)
# What writing an element to memory and reading it back costs, in floating-point operations.
_TRAFFIC = 50


@dataclass(frozen=True)
class Tiling:
    """Cuts the output of `window` into squares with `side` positions to a side."""

    window: Window
    side: int

    @property
    def input_tiles(self) -> Window:
        counts = tuple(math.ceil(size / self.side) for size in self.window.output)
        spans = tuple(self.side + size - 1 for size in self.window.kernel)
        return replace(self.window, output=counts, kernel=spans, strides=(self.side,) * 2)

    @property
    def output_tiles(self) -> Window:
        return replace(self.input_tiles, input=self.window.output, kernel=(self.side,) * 2, before=(0, 0))

    def transforms(self) -> list[Array]:
        """To the points, from an input tile, from a kernel, and (transposed) from an output tile."""
        return [np.kron(rows, columns) for rows, columns in self.along_axes()]

    def along_axes(self) -> list[tuple[Array, Array]]:
        """The two factors of each transform."""
        rows, columns = (_transforms(self.side, size) for size in self.window.kernel)
        return list(zip(rows, columns, strict=True))

    def cost(self, channels: int, filters: int, batch: int) -> float:
        points, outputs = self.input_tiles.taps, self.side**2
        per_tile = (
            channels * points * (2 * points + 2 * _TRAFFIC)
            + filters * points * (2 * channels + _TRAFFIC)
            + filters * outputs * (2 * points + 2 * _TRAFFIC)
        )
        weights = filters * channels * points * (2 * self.window.taps + _TRAFFIC)
        return per_tile * self.input_tiles.positions * batch + weights


def tilings_of(window: Window) -> list[Tiling]:
    if window.rank != 2 or {*window.strides, *window.dilations} != {1} or min(window.kernel) < 2:
        return []
    return [Tiling(window, side) for side in _TILES if side + max(window.kernel) - 2 <= len(_POINTS)]


def choose_tiling(window: Window, channels: int, filters: int, batch: int) -> Tiling | None:
    """The cheapest tiling, if one is cheaper than im2col. It depends on the shapes alone."""
    plain = channels * window.taps * (2 * filters + _TRAFFIC) * window.positions * batch
    best = min(tilings_of(window), key=lambda tiling: tiling.cost(channels, filters, batch), default=None)
    return best if best and best.cost(channels, filters, batch) < 0.8 * plain else None


def forward(tiling: Tiling, x: Value, w: Value) -> Value:
    """[channels, pixels, batch] -> [filters, positions, batch]"""
    to_input, _, to_output = tiling.transforms()
    products = _kernel_points(tiling, w) @ _tile_points(x, tiling.input_tiles, to_input)
    return _from_points(products, tiling.output_tiles, to_output)


def input_gradient(tiling: Tiling, g: Value, w: Value) -> Value:
    to_input, _, to_output = tiling.transforms()
    products = _kernel_points(tiling, w).mT @ _tile_points(g, tiling.output_tiles, to_output)
    return _from_points(products, tiling.input_tiles, to_input)


def weight_gradient(tiling: Tiling, g: Value, x: Value) -> Value:
    """[filters * channels, taps]"""
    to_input, to_kernel, to_output = tiling.transforms()
    g_points = _tile_points(g, tiling.output_tiles, to_output)
    products = g_points @ _tile_points(x, tiling.input_tiles, to_input).mT
    return products.reshape((len(to_kernel), -1)).mT @ to_kernel


def _kernel_points(tiling: Tiling, w: Value) -> Value:
    """[points, filters, channels]"""
    points = constant(tiling.transforms()[1], w.dtype) @ w.reshape((-1, tiling.window.taps)).mT
    return points.reshape((-1, *w.shape[:2]))


def _tile_points(x: Value, tiles: Window, transform: Array) -> Value:
    """[channels, pixels, batch] -> [points, channels, tiles * batch]"""
    channels, pixels, batch = x.shape
    rows, sources = x.reshape((channels * pixels, batch)), tiles.sources()[:, None, :]
    if (sources == PADDING).any():
        rows = op.Concat(rows, full(TensorType(x.dtype, (1, batch)), 0), axis=0)
    index = np.where(sources == PADDING, channels * pixels, sources + pixels * np.arange(channels)[:, None])
    gathered = rows.take(index.astype(np.int32).ravel()).reshape((tiles.taps, -1))
    return (constant(transform, x.dtype) @ gathered).reshape((len(transform), channels, -1))


def _from_points(points: Value, tiles: Window, transform: Array) -> Value:
    """The adjoint of `_tile_points`."""
    count, channels, columns = points.shape
    table = readers_of(tiles.sources().ravel(), tiles.pixels)
    back = transform.T
    if (table == PADDING).any():  # a row of zeros for the table to point at
        back = np.vstack([back, np.zeros(count)])
        table = np.where(table == PADDING, tiles.sources().size, table)
    entries = constant(back, points.dtype) @ points.reshape((count, -1))
    tap, tile = np.divmod(table, tiles.positions)
    index = (tap * channels + np.arange(channels)[:, None, None]) * tiles.positions + tile
    batch = columns // tiles.positions
    picked = entries.reshape((-1, batch)).take(index.astype(np.int32).ravel())
    if len(table) > 1:
        picked = picked.reshape((channels, len(table), -1)).sum(1)
    return picked.reshape((channels, tiles.pixels, batch))


@cache
def _transforms(outputs: int, taps: int) -> tuple[Array, Array, Array]:
    """Toom-Cook along one axis. A correlation is the transpose of a product of polynomials."""
    count = outputs + taps - 1

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[: count - 1], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluate(count)).T, evaluate(taps), evaluate(outputs)
