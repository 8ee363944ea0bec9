"""Splits a reduction over any axes into stages that each reduce either along rows or across them."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from onward.ir import Shape
from onward.passes.fusion.loops.access import Access


class Stage(NamedTuple):
    """Reduces the axes of `shape` on which `kept` has size 1."""

    shape: Shape
    kept: Shape

    @property
    def access(self) -> Access:
        access = Access.dense(math.prod(self.kept)).broadcast(self.kept, self.shape)
        assert access is not None
        return access


def stages(shape: Shape, axes: Collection[int], row_piece: Callable[[int, int], int]) -> Iterator[Stage]:
    """Reduces along the rows first, if the last axis is reduced, and then across them."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    runs = list(Stage(shape, kept).access.runs)
    if runs and not runs[-1].stride:
        length = runs.pop().size
        rows = math.prod(run.size for run in runs)
        while length > 1:
            piece = row_piece(rows, length)
            length //= piece
            yield Stage((rows * length, piece), (rows * length, 1))
    if not all(run.stride for run in runs):
        yield Stage(tuple(run.size for run in runs), tuple(run.size if run.stride else 1 for run in runs))
