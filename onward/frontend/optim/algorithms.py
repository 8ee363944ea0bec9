"""The standard update rules. Each checks its settings, and gives a weight's new value."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from onward.errors import OnwardError
from onward.frontend.nn.arguments import in_range
from onward.frontend.optim.optimizer import Optimizer, Slots
from onward.ir import Value, op


@dataclass(eq=False)
class SGD(Optimizer):
    lr: float = 1e-3
    momentum: float = 0
    _: KW_ONLY
    weight_decay: float = 0
    nesterov: bool = False

    def _check(self) -> None:
        super()._check()
        in_range("momentum", self.momentum)
        in_range("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise OnwardError("Nesterov's method needs a momentum above 0.")

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        g = _decayed(g, w, self.weight_decay)
        if self.momentum:
            slots["momentum"] = velocity = self.momentum * slots["momentum"] + g
            g = g + self.momentum * velocity if self.nesterov else velocity
        return w - lr * g


@dataclass(eq=False)
class Adam(Optimizer):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    def _check(self) -> None:
        super()._check()
        if np.shape(self.betas) != (2,):
            raise OnwardError(f"betas must be two numbers, not {self.betas!r}.")
        for position, beta in enumerate(self.betas):
            in_range(f"betas[{position}]", beta, below=1)
        in_range("eps", self.eps)
        in_range("weight_decay", self.weight_decay)

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        return w - self._change(_decayed(g, w, self.weight_decay), lr, slots)

    def _change(self, g: Value, lr: Value, slots: Slots) -> Value:
        beta1, beta2 = self.betas
        slots["mean"] = mean = beta1 * slots["mean"] + (1 - beta1) * g
        slots["square"] = square = beta2 * slots["square"] + (1 - beta2) * (g * g)
        # The bias corrections go into the scalars, which saves two passes over the weights.
        steps = slots.count().astype(np.float32)
        first, second = (_one_minus_power(beta, steps).astype(g.dtype) for beta in self.betas)
        root = op.Sqrt(second)
        return (lr * root / first) * (mean / (op.Sqrt(square) + self.eps * root))


@dataclass(eq=False)
class AdamW(Adam):
    weight_decay: float = 1e-2

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        shrunk = w * (1 - lr * self.weight_decay) if self.weight_decay else w
        return shrunk - self._change(g, lr, slots)


def _one_minus_power(base: float, exponent: Value) -> Value:
    """1 - base ** exponent, through tanh: the plain difference loses most of float32's digits near 1."""
    half = op.Tanh(exponent * float(-np.log(max(base, 1e-30)) / 2))
    return 2 * half / (1 + half)


@dataclass(eq=False)
class Adagrad(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10

    def _check(self) -> None:
        super()._check()
        for name in ("lr_decay", "weight_decay", "initial_accumulator_value", "eps"):
            in_range(name, getattr(self, name))

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        g = _decayed(g, w, self.weight_decay)
        slots["sum"] = total = slots["sum"] + g * g
        if self.lr_decay:
            lr = lr / (1 + (slots.count() - 1).astype(lr.dtype) * self.lr_decay)
        return w - lr * (g / (op.Sqrt(total + self.initial_accumulator_value) + self.eps))


@dataclass(eq=False)
class RMSprop(Optimizer):
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False

    def _check(self) -> None:
        super()._check()
        in_range("alpha", self.alpha, below=1)
        for name in ("eps", "weight_decay", "momentum"):
            in_range(name, getattr(self, name))

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        g = _decayed(g, w, self.weight_decay)
        slots["square"] = square = self.alpha * slots["square"] + (1 - self.alpha) * (g * g)
        if self.centered:
            slots["mean"] = mean = self.alpha * slots["mean"] + (1 - self.alpha) * g
            square = op.Relu(square - mean * mean)  # rounding can take a steady gradient's variance below 0
        change = g / (op.Sqrt(square) + self.eps)
        if self.momentum:
            slots["momentum"] = change = self.momentum * slots["momentum"] + change
        return w - lr * change


def _decayed(g: Value, w: Value, weight_decay: float) -> Value:
    """The gradient plus that of an L2 penalty."""
    return g + weight_decay * w if weight_decay else g
