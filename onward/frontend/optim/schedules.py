"""Schedules map the number of updates so far to a factor on the learning rate. They run on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onward.errors import OnwardError
from onward.frontend.nn.arguments import in_range, whole

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class StepDecay:
    """Multiplies the rate by `gamma` after each `step_size` updates."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        whole("step_size", self.step_size)
        _require_decay(self.gamma)

    def __call__(self, update: int) -> float:
        return self.gamma ** (update // self.step_size)


@dataclass(frozen=True)
class ExponentialDecay:
    """Multiplies the rate by `gamma` over each `per` updates, a little with every one."""

    gamma: float
    per: int = 1

    def __post_init__(self) -> None:
        _require_decay(self.gamma)
        whole("per", self.per)

    def __call__(self, update: int) -> float:
        return math.pow(self.gamma, update / self.per)


@dataclass(frozen=True)
class CosineDecay:
    """Falls along half a cosine to `final` times the rate in `updates` updates, and stays there."""

    updates: int
    final: float = 0.0

    def __post_init__(self) -> None:
        whole("updates", self.updates)
        in_range("final", self.final)

    def __call__(self, update: int) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * min(update / self.updates, 1))) / 2


@dataclass(frozen=True)
class Warmup:
    """Rises evenly to the full rate in `updates` updates. The schedule `then` starts from there."""

    updates: int
    then: Schedule | None = None

    def __post_init__(self) -> None:
        whole("updates", self.updates, least=0)

    def __call__(self, update: int) -> float:
        if update < self.updates:
            return (update + 1) / self.updates
        return self.then(update - self.updates) if self.then else 1.0


def _require_decay(gamma: float) -> None:
    if in_range("gamma", gamma) > 1:
        raise OnwardError(f"gamma must be at most 1, not {gamma}.")
