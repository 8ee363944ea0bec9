"""Splits a reduction over any axes into stages that a loop does well."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from onward.ir import Shape
from onward.passes.fusion.loops.access import Access

# A longer row is reduced in pieces, which threads can share and whose sums lose fewer digits.
_LONGEST_ROW, _LONGEST_LONE_ROW = 1 << 16, 1 << 12
_FEW_ROWS = 8
_PIECES = range(2048, 63, -1)


class Stage(NamedTuple):
    """Reduces the axes of `shape` on which `kept` has size 1."""

    shape: Shape
    kept: Shape

    @property
    def access(self) -> Access:
        access = Access.dense(math.prod(self.kept)).broadcast(self.kept, self.shape)
        assert access is not None
        return access


def stages(shape: Shape, axes: Collection[int]) -> Iterator[Stage]:
    """First along the rows, if the last axis is reduced, and then across them."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    runs = list(Stage(shape, kept).access.runs)
    if runs and not runs[-1].stride:
        length = runs.pop().size
        rows = math.prod(run.size for run in runs)
        while length > 1:
            piece = _piece(rows, length)
            length //= piece
            yield Stage((rows * length, piece), (rows * length, 1))
    if not all(run.stride for run in runs):
        yield Stage(tuple(run.size for run in runs), tuple(run.size if run.stride else 1 for run in runs))


def _piece(rows: int, length: int) -> int:
    if length <= (_LONGEST_LONE_ROW if rows < _FEW_ROWS else _LONGEST_ROW):
        return length
    divisors = [piece for piece in _PIECES if length % piece == 0]
    return max(divisors, key=lambda piece: piece % 16 == 0, default=length)
