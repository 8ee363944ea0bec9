"""Strided index maps: which element of a buffer each iteration of a loop reads or writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from onward.ir import Node, Shape, ints_of, scalar_of

# A network repeats its shapes from layer to layer, so the same questions come up again and again.
_cached = lru_cache(4096)


class Run(NamedTuple):
    """One loop: `size` iterations that are `stride` elements apart."""

    size: int
    stride: int


class Access(NamedTuple):
    """Nested runs, outermost first. An access has no shape, so a Reshape does not change it.

    It is canonical: no run has size 1 and no two can be merged, so equal accesses compare equal.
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

    @staticmethod
    @_cached
    def dense(size: int) -> Access:
        return Access.of([Run(size, 1)])

    @property
    def footprint(self) -> int:
        """How many different elements it touches."""
        return math.prod(run.size for run in self.runs if run.stride)

    @property
    @_cached
    def cuts(self) -> frozenset[int]:
        """The iteration counts at which a run starts over. The enclosing loops must be split at each."""
        return frozenset(accumulate((run.size for run in reversed(self.runs)), mul))

    def by_axis(self, shape: Shape) -> list[list[Run]] | None:
        """The runs that make up each axis of `shape`, or None if an axis does not divide a run evenly."""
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

    @_cached
    def strides(self, shape: Shape) -> tuple[int, ...]:
        """The stride along each axis. `shape` must have an axis boundary at each of the cuts."""
        axes = self.by_axis(shape)
        assert axes is not None
        assert all(len(runs) <= 1 for runs in axes)
        return tuple(runs[0].stride if runs else 0 for runs in axes)

    def repeated(self, times: int) -> Access:
        """Stays on each element for `times` iterations."""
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


# Turns an access to an op's operand into the access that reads its output, or None if that is not strided.
View = Callable[[Access], Access | None]


def output_views(node: Node) -> Sequence[View] | None:
    """For a Transpose, Expand, Slice, Split or Gather of one index, the view for each output. Else None."""
    x, *rest = node.operands
    if not all(other.static for other in rest):
        return None
    if node.op == "Transpose":
        permutation = node.attrs.get("perm") or range(x.ndim)[::-1]
        return [partial(Access.transposed, shape=x.shape, permutation=permutation)]
    if node.op == "Expand":
        return [partial(Access.broadcast, shape=x.shape, to=node.outputs[0].shape)]
    if node.op in ("Slice", "Split"):
        return [partial(Access.sliced, shape=x.shape, picks=picks) for picks in _picks(node)]
    if node.op == "Gather" and (index := scalar_of(rest[0])) is not None:
        picks, axis = [range(size) for size in x.shape], node.attrs["axis"]
        if -x.shape[axis] <= index < x.shape[axis]:
            start = int(index) % x.shape[axis]
            picks[axis] = range(start, start + 1)
            return [partial(Access.sliced, shape=x.shape, picks=picks)]
    return None


def _picks(node: Node) -> list[list[range]]:
    """The positions that each output of a Slice or a Split keeps."""
    shape = node.operands[0].shape
    picks = [[range(size) for size in y.shape] for y in node.outputs]
    if node.op == "Split":
        axis, start = node.attrs["axis"], 0
        for own in picks:
            own[axis] = range(start, start + len(own[axis]))
            start = own[axis].stop
        return picks
    starts, _, axes, steps = (None if x is None else ints_of(x) for x in (*node.inputs, None, None)[1:5])
    for i, start in enumerate(starts or ()):
        axis, step = axes[i] if axes else i, steps[i] if steps else 1
        first = min(max(start + shape[axis] if start < 0 else start, 0), shape[axis] - 1)
        picks[0][axis] = range(first, first + len(picks[0][axis]) * step, step)
    return picks


@_cached
def loop_shape(cuts: frozenset[int]) -> Shape | None:
    """The sizes of nested loops that are split at all `cuts`, or None unless each cut divides the next."""
    pairs = list(pairwise(sorted({1, *cuts})))
    if any(outer % inner for inner, outer in pairs):
        return None
    return tuple(outer // inner for inner, outer in reversed(pairs))
