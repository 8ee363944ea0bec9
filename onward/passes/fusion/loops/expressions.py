"""What a loop computes for one element, and the steps that put such results into memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from onward.ir import DType, Value
from onward.passes.fusion.loops.access import Access


class Load(NamedTuple):
    buffer: Value
    access: Access


@dataclass(frozen=True, eq=False)
class Formula:
    """`code` is a C expression with `{0}`, `{1}` for the operands and `{n}` for the number of live lanes."""

    code: str
    dtype: DType
    operands: tuple[Expression, ...] = ()
    cost: int = 0  # with that of its operands

    @cached_property
    def loads(self) -> Sequence[Load]:
        return tuple(dict.fromkeys(load for operand in self.operands for load in loads_in(operand)))


Expression = Load | Formula


def cost_of(expression: Expression) -> int:
    return expression.cost if isinstance(expression, Formula) else 0


def loads_in(expression: Expression) -> Sequence[Load]:
    """Each one once."""
    return (expression,) if isinstance(expression, Load) else expression.loads


def cuts_in(*expressions: Expression) -> set[int]:
    return {cut for expression in expressions for load in loads_in(expression) for cut in load.access.cuts}


def viewed(expression: Expression, view: Callable[[Access], Access | None]) -> Expression | None:
    """The same formula on other elements, if `view` can be applied to every load."""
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
    """Evaluates `expression` `size` times, and stores or reduces into `result` by `access`."""

    result: Value
    expression: Expression
    size: int
    access: Access
    scope: str
    reduction: str | None = None  # sum, max or min

    @property
    def loads(self) -> Sequence[Load]:
        return loads_in(self.expression)

    @cached_property
    def cuts(self) -> frozenset[int]:
        return self.access.cuts | cuts_in(self.expression)

    @property
    def per_row(self) -> bool:
        """Whether it has one result for each run of adjacent elements."""
        return bool(self.access.runs) and not self.access.runs[-1].stride

    @property
    def across_rows(self) -> bool:
        """Whether its results are known only when the whole loop has ended."""
        return self.reduction is not None and not self.per_row

    def repeated(self, times: int) -> Step:
        """The same step as a part of a loop whose rows have `times` elements for each one of its own."""
        expression = viewed(self.expression, lambda access: access.repeated(times))
        assert expression is not None
        return replace(
            self, expression=expression, size=self.size * times, access=self.access.repeated(times)
        )
