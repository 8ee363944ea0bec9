"""The loop IR: expressions that compute one element, and steps that store or reduce them.

It holds ONNX op names, dtypes and accesses only. A backend's renderer turns it into source code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onward.ir import DType, Value
from onward.passes.fusion.loops.access import Access, View

# The one op that ONNX lacks. It takes an int64 index into an axis of `size` (an attribute), which may count
# from the end, and returns it as a non-negative int32. A kernel that can fail does so if it is out of range.
CHECKED_INDEX = "loop.CheckedIndex"


class Load(NamedTuple):
    buffer: Value
    access: Access

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Constant:
    number: np.generic

    @property
    def dtype(self) -> DType:
        return self.number.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """An element-wise op, with the meaning that ONNX gives it."""

    op: str
    dtype: DType
    operands: tuple[Expression, ...]
    cost: int  # including that of its operands
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def loads(self) -> Sequence[Load]:
        return tuple(dict.fromkeys(load for operand in self.operands for load in loads_in(operand)))


Expression = Load | Constant | Apply


def cost_of(expression: Expression) -> int:
    return expression.cost if isinstance(expression, Apply) else 0


def loads_in(expression: Expression) -> Sequence[Load]:
    """The distinct loads of an expression."""
    if isinstance(expression, Apply):
        return expression.loads
    return (expression,) if isinstance(expression, Load) else ()


def cuts_in(*expressions: Expression) -> frozenset[int]:
    return frozenset(cut for each in expressions for load in loads_in(each) for cut in load.access.cuts)


def viewed(expression: Expression, view: View) -> Expression | None:
    """The expression with `view` applied to every load, or None if that is not possible."""
    if isinstance(expression, Constant):
        return expression
    if isinstance(expression, Load):
        access = view(expression.access)
        return None if access is None else Load(expression.buffer, access)
    moved = {}
    for operand in dict.fromkeys(expression.operands):
        if (new := viewed(operand, view)) is None:
            return None
        moved[operand] = new
    return replace(expression, operands=tuple(moved[operand] for operand in expression.operands))


@dataclass(frozen=True, eq=False)
class Step:
    """Evaluates `expression` for `size` iterations, and stores or reduces it into `result` at `access`."""

    result: Value
    expression: Expression
    size: int
    access: Access
    scope: str
    reduction: str | None = None  # the op that combines the terms, in float32: "Add", "Max" or "Min"
    # A reduction across rows may be split: `result` then holds this many partial results, one after the
    # other, and `access` is that of the first. The renderer decides which rows go into which.
    parts: int = 1

    @property
    def loads(self) -> Sequence[Load]:
        return loads_in(self.expression)

    @cached_property
    def cuts(self) -> frozenset[int]:
        return self.access.cuts | cuts_in(self.expression)

    @property
    def per_row(self) -> bool:
        """Whether it has one result for each row, which is a run of consecutive iterations."""
        return bool(self.access.runs) and not self.access.runs[-1].stride

    @property
    def across_rows(self) -> bool:
        """Whether its results are known only when the whole loop has ended."""
        return self.reduction is not None and not self.per_row

    def repeated(self, times: int) -> Step:
        """The same step with each iteration stretched to a row of `times` iterations."""
        expression = viewed(self.expression, lambda access: access.repeated(times))
        assert expression is not None
        return replace(
            self, expression=expression, size=self.size * times, access=self.access.repeated(times)
        )
