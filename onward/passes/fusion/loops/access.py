"""Where in a buffer each step of a loop reads or writes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from onward.ir import Shape


class Run(NamedTuple):
    size: int
    stride: int


class Access(NamedTuple):
    """Nested runs, outermost first. It knows no shape, so a Reshape leaves it as it is.

    No run has size 1 and no two could be merged: equal accesses are equal tuples.
    """

    runs: tuple[Run, ...]
    offset: int = 0

    @classmethod
    def of(cls, runs: Iterable[Run], offset: int = 0) -> Access:
        merged: list[Run] = []
        for size, stride in runs:
            if merged and merged[-1].stride == size * stride:
                merged[-1] = Run(merged[-1].size * size, stride)
            elif size != 1:
                merged.append(Run(size, stride))
        return cls(tuple(merged), offset)

    @classmethod
    def dense(cls, size: int) -> Access:
        return _dense(size)

    @property
    def footprint(self) -> int:
        """How many different elements it touches."""
        return math.prod(run.size for run in self.runs if run.stride)

    @property
    def cuts(self) -> frozenset[int]:
        """The numbers of steps after which a run starts over."""
        return _cuts(self.runs)

    def by_axis(self, shape: Shape) -> list[list[Run]] | None:
        """The runs that make up each axis of `shape`, unless an axis ends in the middle of one."""
        left, axes = list(self.runs), list[list[Run]]()
        for size in reversed(shape):
            axes.insert(0, [])
            while size > 1:
                run = left.pop()
                taken = min(size, run.size)
                if max(size, run.size) % taken:
                    return None
                if taken < run.size:
                    left.append(Run(run.size // taken, run.stride * taken))
                axes[0].insert(0, Run(taken, run.stride))
                size //= taken
        return axes

    def strides(self, shape: Shape) -> tuple[int, ...]:
        """One for each axis of a shape that has all of its cuts."""
        return _strides(self, shape)

    def repeated(self, times: int) -> Access:
        """Stays on each element for so many steps."""
        return Access.of([*self.runs, Run(times, 0)], self.offset)

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> Access | None:
        axes = self.by_axis(shape)
        if axes is None:
            return None
        return Access.of((run for axis in permutation for run in axes[axis]), self.offset)

    def broadcast(self, shape: Shape, to: Shape) -> Access | None:
        axes = self.by_axis((1,) * (len(to) - len(shape)) + shape)
        if axes is None:
            return None
        spread = (runs or [Run(size, 0)] for runs, size in zip(axes, to, strict=True))
        return Access.of((run for runs in spread for run in runs), self.offset)

    def sliced(self, shape: Shape, picks: Sequence[range]) -> Access | None:
        """`picks` holds the positions to keep on each axis."""
        axes, offset = self.by_axis(shape), self.offset
        if axes is None:
            return None
        for runs, size, pick in zip(axes, shape, picks, strict=True):
            if pick != range(size):
                if len(runs) > 1:
                    return None
                offset += pick.start * runs[0].stride
                runs[0] = Run(len(pick), runs[0].stride * pick.step)
        return Access.of((run for runs in axes for run in runs), offset)


def loop_shape(cuts: Iterable[int]) -> Shape | None:
    """The nested loops that have all these cuts, if each divides the next."""
    return _loop_shape(frozenset(cuts))


# A network repeats its shapes from layer to layer.
_remembered = lru_cache(4096)


@_remembered
def _dense(size: int) -> Access:
    return Access.of([Run(size, 1)])


@_remembered
def _cuts(runs: tuple[Run, ...]) -> frozenset[int]:
    return frozenset(accumulate((run.size for run in reversed(runs)), mul))


@_remembered
def _strides(access: Access, shape: Shape) -> tuple[int, ...]:
    axes = access.by_axis(shape)
    assert axes is not None
    assert all(len(runs) <= 1 for runs in axes)
    return tuple(runs[0].stride if runs else 0 for runs in axes)


@_remembered
def _loop_shape(cuts: frozenset[int]) -> Shape | None:
    pairs = list(pairwise(sorted({1, *cuts})))
    if any(outer % inner for inner, outer in pairs):
        return None
    return tuple(outer // inner for inner, outer in reversed(pairs))
