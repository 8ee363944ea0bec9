"""Functions of each element, and choices between elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onward.errors import OnwardError, ShapeError
from onward.frontend.tensor.base import TensorBase, as_value, broadcast_shape, wrap
from onward.frontend.tensor.promotion import as_type, floating, promoted
from onward.ir import Value, op
from onward.ir.ops.gradients import stop_gradient
from onward.ir.types import BOOL

if TYPE_CHECKING:
    from onward.frontend.tensor import Tensor

    _Method = Callable[[Any], Tensor]


def _of_floats(formula: Callable[[Value], Value]) -> _Method:
    return lambda x: wrap(formula(floating(x.value)))


def _keeping_dtype(formula: Callable[[Value], Value]) -> _Method:
    return lambda x: wrap(formula(x.value))


def _rounding(kind: str) -> _Method:
    return _keeping_dtype(lambda x: op[kind](x) if x.is_float else x)


def _refined(plain: Value, x: Value, near_zero: Value) -> Value:
    """The plain formula's gradient, and near zero, where its value loses digits, the better value."""
    return plain + stop_gradient(op.Where(abs(x) < 0.5, near_zero - plain, 0))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    return _refined(op.Log(rounded), x, op.Log(rounded) + (x - (rounded - 1)) / rounded)


def _expm1(x: Value) -> Value:
    half = op.Tanh(x * 0.5)
    return _refined(op.Exp(x) - 1, x, 2 * half / (1 - half))


def select(condition: Any, a: Value, b: Value) -> Value:
    chosen = as_value(condition)
    if chosen.dtype != BOOL:
        raise ShapeError(f"A condition holds booleans, not {chosen.type}. Compare it, or use `.bool()`.")
    # ONNX Runtime has no Where for booleans.
    return (chosen & a) | (~chosen & b) if a.dtype == BOOL else op.Where(chosen, a, b)


class Elementwise(TensorBase):
    __abs__ = abs = _keeping_dtype(op.Abs)
    sign = _keeping_dtype(op.Sign)
    square = _keeping_dtype(lambda x: x * x)
    relu = _keeping_dtype(lambda x: op.Relu(x) if x.is_float else op.Max(x, 0))
    floor = _rounding("Floor")
    ceil = _rounding("Ceil")
    round = _rounding("Round")
    exp = _of_floats(op.Exp)
    expm1 = _of_floats(_expm1)
    log = _of_floats(op.Log)
    log1p = _of_floats(_log1p)
    sqrt = _of_floats(op.Sqrt)
    rsqrt = _of_floats(lambda x: op.Reciprocal(op.Sqrt(x)))
    reciprocal = _of_floats(op.Reciprocal)
    sin = _of_floats(op.Sin)
    cos = _of_floats(op.Cos)
    tanh = _of_floats(op.Tanh)
    sigmoid = _of_floats(op.Sigmoid)
    erf = _of_floats(op.Erf)
    isnan = _of_floats(op.IsNaN)
    isinf = _of_floats(op.IsInf)

    def maximum(self, other: Any) -> Tensor:
        return wrap(op.Max(*promoted(self, other)))

    def minimum(self, other: Any) -> Tensor:
        return wrap(op.Min(*promoted(self, other)))

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        if min is None and max is None:
            raise OnwardError("clamp needs a min, a max or both.")
        x, *bounds = promoted(self, *(bound for bound in (min, max) if bound is not None))
        low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
        if all(bound.ndim == 0 for bound in bounds):
            return wrap(op.Clip(x, low, high))
        x = x if low is None else op.Where(x < low, low, x)
        return wrap(x if high is None else op.Where(x > high, high, x))

    clip = clamp

    def where(self, condition: Any, other: Any) -> Tensor:
        return wrap(select(condition, *promoted(self, other)))

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        if broadcast_shape(self.shape, as_value(mask).shape) != self.shape:
            raise ShapeError(f"The mask is {as_value(mask).type}, which is larger than {self!r}.")
        return wrap(select(mask, as_type(value, self.dtype), self.value))
