"""Divides a nest among the programs of a grid. A program works on one tile of rows and columns at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onward.passes.fusion.loops.expressions import Step
from onward.passes.fusion.loops.kernels import Nest

MAX_ROW = 4096  # the longest row that a program holds in registers
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor
_MIN_TILE, _TILE, _LOOPED_TILE = 512, 2048, 4096
_MAX_PARTS, _MIN_ROWS_PER_PART = 512, 16
MAX_PARTIAL_SUMS = 1 << 19


class Index(NamedTuple):
    """Some axes of a nest, counted as one. Its blocks go to the programs in turn."""

    axes: Sequence[int]
    size: int
    block: int
    programs: int

    @property
    def trips(self) -> int:
        """How many blocks each program takes."""
        return -(-self.size // (self.block * self.programs))

    @property
    def overshoots(self) -> bool:
        return self.trips * self.programs * self.block > self.size


class Tiling(NamedTuple):
    outer: Index  # the axes that a reduction across rows keeps, apart from the columns
    rows: Index
    columns: Index

    @property
    def programs(self) -> int:
        return math.prod(index.programs for index in self)

    @property
    def warps(self) -> int:
        elements = self.rows.block * self.columns.block
        return 8 if elements >= _LOOPED_TILE else min(max(elements // 128, 1), 4)


def count_parts(step: Step) -> int:
    """Into how many partial results a reduction across rows is split, so that it fills the GPU."""
    results = step.result.size
    rows, outer = step.size // results, results // step.access.runs[-1].size
    parts = min(rows // _MIN_ROWS_PER_PART, _MAX_PARTS // outer, MAX_PARTIAL_SUMS // results)
    return _power_below(parts) if parts >= 4 else 1


def row_piece(rows: int, length: int) -> int:
    """A few long rows are reduced in pieces, to give more programs work."""
    if length <= 4 * MAX_ROW or rows >= _ENOUGH_PROGRAMS:
        return length
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    pieces = [piece for n in small for piece in (n, length // n) if piece >= 64]
    # Aligned pieces are loaded in vectors.
    return min(pieces, key=lambda piece: abs(math.log2(piece / MAX_ROW)) + 2 * bool(piece % 8))


def tile(nest: Nest) -> Tiling:
    shape, axes = nest.shape, range(len(nest.shape))

    def index(own: Iterable[int], block: int, programs: int | None = None) -> Index:
        own = list(own)
        size = math.prod(shape[axis] for axis in own)
        block = min(block, _power_above(size))
        return Index(own, size, block, programs or -(-size // block))

    def last(length: int) -> list[int]:
        return [axis for axis in axes if math.prod(shape[axis:]) <= length]

    if total := next((step for step in nest.steps.values() if step.across_rows), None):
        width = MAX_ROW if nest.columns else 128
        columns = index(last(total.access.runs[-1].size), width)
        strides, before = total.access.strides(shape), axes[: columns.axes[0]]
        depth = _power_below(nest.size // total.access.footprint // total.parts)
        height = min(_LOOPED_TILE // columns.block, depth)
        rows = index((axis for axis in before if not strides[axis]), height, total.parts)
        return Tiling(index((axis for axis in before if strides[axis]), 1), rows, columns)
    elements = min(max(_power_below(nest.size // _ENOUGH_PROGRAMS), _MIN_TILE), _TILE)
    transposed = _transposed_axis(nest)
    if nest.columns:
        # A tile of several rows reads whole sectors of an operand that is contiguous across the rows.
        least = 8 if transposed is not None and transposed not in last(nest.columns) else 1
        columns = index(last(nest.columns), MAX_ROW // least, programs=1)
        elements = max(elements, least * columns.block)
    elif transposed is not None and math.prod(shape[transposed + 1 :]) >= 16:
        columns, elements = index(axes[transposed + 1 :], 64), _TILE
    elif len(shape) > 1 and shape[-1] % 32 == 0:  # what is broadcast is then loaded once for a tile
        columns = index(axes[-1:], math.gcd(shape[-1], 256))
    else:
        columns = index(axes, elements)
    return Tiling(index((), 1), index(axes[: columns.axes[0]], elements // columns.block), columns)


def _transposed_axis(nest: Nest) -> int | None:
    """An axis other than the last along which a full-size operand is contiguous."""
    for step in nest.steps.values():
        for load in step.loads:
            strides = load.access.strides(nest.shape)
            if load.access.footprint == nest.size and 1 in strides[:-1]:
                return strides.index(1)
    return None


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
