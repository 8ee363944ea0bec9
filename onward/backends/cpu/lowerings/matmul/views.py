"""Sees through the ops that only rearrange elements, to the memory that holds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onward.backends.cpu.lowerings.matmul.contraction import Layout
from onward.ir import Node, Shape, Value, ints_of, scalar_of
from onward.ir.schema import RESHAPES
from onward.passes.layout import peel

# One axis as nested loops, the outermost first: the length and the stride of each. None has length one.
Axis = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class View:
    """Where the elements of a tensor lie in a dense one."""

    axes: tuple[Axis, ...]
    start: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> View:
        return cls(tuple(_loop(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(length for length, _ in axis) for axis in self.axes)

    @property
    def has_runs(self) -> bool:
        """Whether its rows or its columns are neighbours in memory, so that a product can move vectors."""
        return any(not axis or axis[-1][1] == 1 for axis in self.axes[-2:])

    def transpose(self, permutation: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in permutation))

    def expand(self, shape: Shape) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return replace(self, axes=tuple(own or _loop(size, 0) for own, size in zip(axes, shape, strict=True)))

    def reshape(self, shape: Shape) -> View | None:
        """None if a new axis would end in the middle of a loop's round."""
        loops = _merged([loop for axis in self.axes for loop in axis])
        axes = []
        for size in shape:
            axis = []
            while size > 1:
                length, stride = loops.pop(0)
                if length > size and length % size == 0:
                    loops.insert(0, (length // size, stride))
                    length, stride = size, stride * (length // size)
                if size % length:
                    return None
                axis.append((length, stride))
                size //= length
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def narrow(self, axis: int, first: int, count: int, step: int = 1) -> View | None:
        if len(self.axes[axis]) > 1:
            return None
        stride = self.axes[axis][0][1] if self.axes[axis] else 0
        axes = list(self.axes)
        axes[axis] = _loop(count, stride * step)
        return View(tuple(axes), self.start + first * stride)

    def layout(self) -> Layout:
        """As a batch of matrices in the last two axes."""
        *batch, rows, columns = self.axes
        return Layout.of([loop for axis in batch for loop in axis], rows, columns, self.start)


class Origin(NamedTuple):
    data: Value
    view: View
    factor: float = 1

    @classmethod
    def itself(cls, x: Value) -> Origin:
        return cls(x, View.dense(x.shape))


def origin_of(x: Value) -> Origin:
    """The earliest value of whose elements `x` is a view, times a constant."""
    node = (
        None if x.static else x.made_by("Expand", "Gather", "Mul", "Slice", "Split", "Transpose", *RESHAPES)
    )
    if node and all(operand.static for operand in node.operands[1:]):
        for data, view, factor in (origin_of(node.operands[0]), Origin.itself(node.operands[0])):
            if node.op == "Mul" and (scale := scalar_of(node.operands[1])) and is_moderate(factor * scale):
                return Origin(data, view.expand(x.shape), factor * scale)
            if node.op != "Mul" and (found := _applied(node, x, view)):
                return Origin(data, found, factor)
    return Origin.itself(x)


def is_moderate(factor: float) -> bool:
    """Taken out of a sum, an extreme factor could make it overflow."""
    return 2**-10 <= abs(factor) <= 2**10


def _applied(node: Node, y: Value, view: View) -> View | None:
    if node.op == "Transpose":
        return view.transpose(peel(y)[1])
    if node.op == "Expand":
        return view.expand(y.shape)
    if node.op == "Slice":
        return _sliced(node, view)
    if node.op in RESHAPES:
        return view.reshape(y.shape)
    axis = node.attrs["axis"]
    if node.op == "Split":
        earlier = node.outputs[: node.outputs.index(y)]
        return view.narrow(axis, sum(part.shape[axis] for part in earlier), y.shape[axis])
    indices, size = node.operands[1], view.shape[axis]
    if indices.size != 1 or not -size <= (index := ints_of(indices.reshape((1,)))[0]) < size:
        return None
    picked = view.narrow(axis, index % size, 1)
    return picked and picked.reshape(y.shape)


def _sliced(node: Node, view: View) -> View | None:
    starts, _, axes, steps = (None if x is None else ints_of(x) for x in (*node.inputs[1:], None, None)[:4])
    assert starts is not None
    found: View | None = view
    for axis, start, step in zip(axes or range(len(starts)), starts, steps or [1] * len(starts), strict=True):
        size = view.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        count = node.outputs[0].shape[axis]
        if found and (count, step) != (size, 1):
            found = found.narrow(axis, first, count, step)
    return found


def _loop(length: int, stride: int) -> Axis:
    return () if length == 1 else ((length, stride),)


def _merged(loops: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for length, stride in loops:
        if merged and merged[-1][1] == length * stride:
            length *= merged.pop()[0]
        merged.append((length, stride))
    return merged
