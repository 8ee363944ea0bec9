"""Reductions and running sums. Elements that tie for a maximum or a minimum share its gradient evenly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onward.ir import Value, constant, emit, ints_of, op
from onward.ir.ops.collectives import SUM, sum_over_ranks
from onward.ir.ops.indexing import positions_along
from onward.ir.types import INT64
from onward.passes.autodiff.masking import gated
from onward.passes.autodiff.registry import define


@dataclass(frozen=True)
class _Reduction:
    """The axes of one reduction from `x` to `y`. They may be known only at run time."""

    x: Value
    y: Value
    axes: Value | None
    attrs: dict[str, Any]

    def reduce(self, kind: str, full: Value) -> Value:
        return emit(f"Reduce{kind}", [full, self.axes], self.attrs, types=[self.y.type])[0]

    def restore(self, reduced: Value) -> Value:
        """Lines up a value of the shape of `y` with `x`, for broadcasting."""
        if reduced.ndim in (0, self.x.ndim) or self.axes is None:
            return reduced
        if self.axes.static:
            return reduced.unsqueeze(*ints_of(self.axes))
        axes, source = op.Mod(self.axes, self.x.ndim), constant(0, INT64)
        for axis, size in enumerate(self.x.shape):
            is_kept = axes.equal(axis).astype(INT64).sum().equal(0)
            source = op.Where(is_kept, source * size + positions_along(axis, self.x.shape), source)
        return reduced.reshape([reduced.size]).take(source)


def _define(kind: str, formula: Callable[[Value, Value, Value, _Reduction], Value]) -> None:
    def rule(g: Value, y: Value, x: Value, axes: Value | None = None, **attrs: int) -> Value | None:
        return formula(g, y, x, _Reduction(x, y, axes, attrs)).expand(x.shape) if x.size else None

    define(f"Reduce{kind}", rule)


def _extremum(g: Value, y: Value, x: Value, over: _Reduction) -> Value:
    wins = x.equal(over.restore(y))
    return gated(over.restore(g / over.reduce("Sum", wins.astype(x.dtype))), wins)


def _product(g: Value, y: Value, x: Value, over: _Reduction) -> Value:
    """Each element gets the product of the others, which `y / x` would not give at a zero."""
    is_zero = x.equal(0).astype(x.dtype)
    nonzero = x + is_zero
    no_other_zero = over.restore(over.reduce("Sum", is_zero)).equal(is_zero)
    return (over.restore(g * over.reduce("Prod", nonzero)) / nonzero).masked(no_other_zero)


_define("Sum", lambda g, y, x, over: over.restore(g))
_define("Mean", lambda g, y, x, over: over.restore(g * (y.size / x.size)))
_define("Max", _extremum)
_define("Min", _extremum)
_define("Prod", _product)
_define("L1", lambda g, y, x, over: over.restore(g) * op.Sign(x))
_define("L2", lambda g, y, x, over: over.restore(op.Where(y.equal(0), 0, g / y)) * x)
_define("SumSquare", lambda g, y, x, over: over.restore(g * 2) * x)
_define("LogSum", lambda g, y, x, over: over.restore(g / over.reduce("Sum", x)))
_define("LogSumExp", lambda g, y, x, over: over.restore(g) * op.Exp(x - over.restore(y)))

define(
    "CumSum",
    lambda g, y, x, axis, exclusive, reverse: op.CumSum(g, axis, exclusive=exclusive, reverse=1 - reverse),
)
# Every rank's loss depends on an all-reduce, so its gradient is an all-reduce too.
define(SUM, lambda g, y, x: sum_over_ranks(g))
