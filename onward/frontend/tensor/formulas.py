"""The tensor methods' formulas that take more than one op. They work on graph values."""

from typing import Any

from onward.errors import ShapeError
from onward.frontend.tensor.base import as_value
from onward.ir import Value, op
from onward.ir.ops.gradients import stop_gradient
from onward.ir.types import BOOL


def floor_divide(a: Value, b: Value) -> Value:
    exact = (a - remainder(a, b)) / b
    return op.Round(exact) if a.is_float else exact


def remainder(a: Value, b: Value) -> Value:
    """With the sign of `b`, as in Python."""
    if not a.is_float:
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return rest + b.masked(op.Sign(rest) * b < 0)


def _refined(plain: Value, x: Value, near_zero: Value) -> Value:
    """Has the gradient of `plain`, but the value of `near_zero` for small `x`, where `plain` loses digits."""
    return plain + stop_gradient(op.Where(abs(x) < 0.5, near_zero - plain, 0))


def log1p(x: Value) -> Value:
    rounded = x + 1
    return _refined(op.Log(rounded), x, op.Log(rounded) + (x - (rounded - 1)) / rounded)


def expm1(x: Value) -> Value:
    half = op.Tanh(x * 0.5)
    return _refined(op.Exp(x) - 1, x, 2 * half / (1 - half))


def select(condition: Any, a: Value, b: Value) -> Value:
    chosen = as_value(condition)
    if chosen.dtype != BOOL:
        raise ShapeError(f"A condition holds booleans, not {chosen.type}. Compare it, or use `.bool()`.")
    # ONNX Runtime has no Where for booleans.
    return (chosen & a) | (~chosen & b) if a.dtype == BOOL else op.Where(chosen, a, b)


def root(x: Value, degree: float) -> Value:
    """Passes no gradient at zero, where the slope is infinite."""
    is_zero = x.equal(0)
    safe = x + is_zero.astype(x.dtype)
    return (op.Sqrt(safe) if degree == 2 else safe ** (1 / degree)).masked(~is_zero)
