"""Element-wise arithmetic."""

import math
from collections.abc import Sequence
from functools import reduce

from onward.ir import Node, Value, op, scalar_of
from onward.passes.autodiff.masking import gated
from onward.passes.autodiff.registry import Cotangents, composite, define, flat, joint

define("Identity", lambda g, y, x: g)
define("Cast", lambda g, y, x, **_: g)
define("CastLike", lambda g, y, x, like, **_: g, None)
define("Neg", lambda g, y, x: -g)
define("Abs", lambda g, y, x: g * op.Sign(x))
define("Add", lambda g, y, a, b: g, lambda g, y, a, b: g)
define("Sub", lambda g, y, a, b: g, lambda g, y, a, b: -g.sum_to(b.shape))
define("Mul", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
define("Div", lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y).sum_to(b.shape) / b)
define("Mod", lambda g, y, a, b, **_: g, lambda g, y, a, b, **_: g * op.Round((y - a) / b))
define("Reciprocal", lambda g, y, x: -g * y * y)
define("Exp", lambda g, y, x: g * y)
define("Log", lambda g, y, x: g / x)
define("Sqrt", lambda g, y, x: g * 0.5 / y)
define("Erf", lambda g, y, x: g * op.Exp(math.log(2 / math.sqrt(math.pi)) - x * x))

define("Sin", lambda g, y, x: g * op.Cos(x))
define("Cos", lambda g, y, x: -g * op.Sin(x))
define("Tan", lambda g, y, x: g * (1 + y * y))
define("Asin", lambda g, y, x: g / op.Sqrt(1 - x * x))
define("Acos", lambda g, y, x: -g / op.Sqrt(1 - x * x))
define("Atan", lambda g, y, x: g / (1 + x * x))
define("Sinh", lambda g, y, x: g * op.Cosh(x))
define("Cosh", lambda g, y, x: g * op.Sinh(x))
define("Asinh", lambda g, y, x: g / op.Sqrt(x * x + 1))
define("Acosh", lambda g, y, x: g / op.Sqrt(x * x - 1))
define("Atanh", lambda g, y, x: g / (1 - x * x))

define(
    "Where",
    None,
    lambda g, y, condition, a, b: op.Where(condition, g, 0),
    lambda g, y, condition, a, b: op.Where(condition, 0, g),
)

define("onward.ScaleGradient", lambda g, y, x, factor: g * factor, None)
flat("onward.StopGradient", "Ceil", "Floor", "Round", "Sign", "Hardmax")
# These read only the shape of a float operand, or draw from it.
flat("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


def _power_base(g: Value, y: Value, x: Value, exponent: Value) -> Value | None:
    if (known := scalar_of(exponent)) is not None:
        return None if known == 0 else g * known * x ** (known - 1)
    exponent = exponent.astype(x.dtype)
    return op.Where(exponent.equal(0), 0, g * exponent * x ** (exponent - 1))


def _power_exponent(g: Value, y: Value, x: Value, exponent: Value) -> Value:
    return g * op.Where(x.equal(0) & (exponent >= 0), 0, y * op.Log(x))


define("Pow", _power_base, _power_exponent)


def _clip_input(g: Value, y: Value, x: Value, *_: Value | None) -> Value:
    return gated(g, y.equal(x))


def _clip_low(g: Value, y: Value, x: Value, low: Value, high: Value | None = None) -> Value:
    return gated(g, x < low if high is None else (x < low) & (low <= high)).sum().reshape(low.shape)


def _clip_high(g: Value, y: Value, x: Value, low: Value | None, high: Value) -> Value:
    return gated(g, x > high if low is None else (x > high) | (low > high)).sum().reshape(high.shape)


define("Clip", _clip_input, _clip_low, _clip_high)


@joint("Max", "Min")
def _extremum(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    """Operands that tie share the gradient evenly."""
    (g,), (y,) = incoming, node.outputs
    assert g is not None
    wins = [x.equal(y) for x in node.operands]
    if len(wins) == 2:  # without `y`, which mixed precision may have rounded where an operand is not
        a, b = node.operands if node.op == "Max" else node.operands[::-1]
        wins = [a >= b, b >= a]
    share = g / reduce(Value.__add__, (win.astype(y.dtype) for win in wins))
    return [gated(share, win) for win in wins]


@composite("Sum")
def _sum(node: Node, *terms: Value) -> Value:
    return reduce(Value.__add__, terms)


@composite("Mean")
def _mean(node: Node, *terms: Value) -> Value:
    return reduce(Value.__add__, terms) / len(terms)
