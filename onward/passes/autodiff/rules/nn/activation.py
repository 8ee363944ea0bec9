"""Activations. Where one has no derivative, as ReLU at 0, its gradient is PyTorch's."""

import math

from onward.ir import Value, op
from onward.passes.autodiff.masking import comes_from, gated
from onward.passes.autodiff.registry import define

_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def _leaky(g: Value, x: Value, slope: Value | float) -> Value:
    return g * ((x > 0).astype(x.dtype) * (1 - slope) + slope)


def _gelu(g: Value, y: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        # With the gate s = (1 + tanh(u)) / 2 = sigmoid(2u), y = x s and y' = s + y (1 - s) 2u'.
        square = x * x
        gate = op.Sigmoid(x * (square * (2 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE))
        return g * (gate + y * (1 - gate) * (square * (6 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE))
    u = x * math.sqrt(0.5)
    return g * ((op.Erf(u) + 1) * 0.5 + u * op.Exp(-0.5 * math.log(math.pi) - u * u))


def _mish(g: Value, y: Value, x: Value) -> Value:
    gate = op.Tanh(op.Softplus(x))
    return g * (gate + x * op.Sigmoid(x) * (1 - gate * gate))


def _softmax(g: Value, y: Value, x: Value, axis: int) -> Value:
    # A fully masked row is NaN, and exporters follow such a Softmax with a Where that drops it.
    if comes_from(g, {"Add", "Cast", "Identity"}, lambda node: node.op == "Where"):
        y = op.Where(op.IsNaN(y), 0, y)
    return y * (g - (g * y).sum(axis, keepdims=True))


def _hard_swish(g: Value, y: Value, x: Value) -> Value:
    return g * ((x / 3 + 0.5).masked(abs(x) < 3) + (x >= 3).astype(x.dtype))


define("Relu", lambda g, y, x: gated(g, y > 0))
define("LeakyRelu", lambda g, y, x, alpha: _leaky(g, x, alpha))
define("PRelu", lambda g, y, x, slope: _leaky(g, x, slope), lambda g, y, x, slope: g * op.Min(x, 0))
define("ThresholdedRelu", lambda g, y, x, alpha: gated(g, x > alpha))
define("Shrink", lambda g, y, x, lambd, bias: gated(g, (x > lambd) | (x < -lambd)))
define("Elu", lambda g, y, x, alpha: g * op.Where(x > 0, 1, y + alpha))
define("Selu", lambda g, y, x, alpha, gamma: g * op.Where(x > 0, gamma, y + alpha * gamma))
define("Celu", lambda g, y, x, alpha: g * op.Exp(op.Min(x, 0) / alpha))
define("Gelu", _gelu)
define("Mish", _mish)
define("Sigmoid", lambda g, y, x: g * y * (1 - y))
define("HardSigmoid", lambda g, y, x, alpha, beta: gated(g * alpha, (y > 0) & (y < 1)))
define("HardSwish", _hard_swish)
define("Tanh", lambda g, y, x: g * (1 - y * y))
define("Softplus", lambda g, y, x: g * op.Sigmoid(x))
define("Softsign", lambda g, y, x: g / (1 + abs(x)) ** 2)
define("Softmax", _softmax)
define("LogSoftmax", lambda g, y, x, axis: g - op.Exp(y) * g.sum(axis, keepdims=True))
