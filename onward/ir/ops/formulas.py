"""Element-wise functions that take more than one op, for tensor methods and importers."""

from onward.ir.builder import op
from onward.ir.ops.gradients import stop_gradient
from onward.ir.value import Value


def floor_divide(a: Value, b: Value) -> Value:
    exact = (a - remainder(a, b)) / b
    return op.Round(exact) if a.is_float else exact


def remainder(a: Value, b: Value) -> Value:
    """With the sign of `b`, as in Python."""
    if not a.is_float:
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(rest) * b < 0, rest + b, rest)


def _refined(plain: Value, x: Value, near_zero: Value) -> Value:
    """Has the gradient of `plain`, but the value of `near_zero` for small `x`, where `plain` loses digits."""
    return plain + stop_gradient(op.Where(abs(x) < 0.5, near_zero - plain, 0))


def log1p(x: Value) -> Value:
    rounded = x + 1
    return _refined(op.Log(rounded), x, op.Log(rounded) + (x - (rounded - 1)) / rounded)


def expm1(x: Value) -> Value:
    half = op.Tanh(x * 0.5)
    return _refined(op.Exp(x) - 1, x, 2 * half / (1 - half))


def root(x: Value, degree: float) -> Value:
    """Passes no gradient at zero, where the slope is infinite."""
    is_zero = x.equal(0)
    safe = x + is_zero.astype(x.dtype)
    return (op.Sqrt(safe) if degree == 2 else safe ** (1 / degree)).masked(~is_zero)
