"""Losses on the difference between output and target."""

from dataclasses import dataclass
from typing import Any

from onward.errors import OnwardError
from onward.frontend.losses.base import (
    Criterion,
    Predictions,
    Tally,
    float_outputs,
    like_output,
    tally,
    widened,
)
from onward.ir import Value, op


class _RegressionLoss(Criterion):
    def _tally(self, output: Any, target: Value) -> Tally:
        y = widened(float_outputs(output)[0])
        return tally(self._penalty(y - like_output(target, y)))

    def _predictions(self, output: Any, target: Value) -> list[Predictions]:
        y = widened(float_outputs(output)[0])
        shape = y.shape if y.ndim == 2 else (y.size, 1)
        return [Predictions("values", y.reshape(shape), like_output(target, y).reshape(shape))]

    def _penalty(self, error: Value) -> Value:
        raise NotImplementedError


class MSELoss(_RegressionLoss):
    def _penalty(self, error: Value) -> Value:
        return error * error


class L1Loss(_RegressionLoss):
    def _penalty(self, error: Value) -> Value:
        return abs(error)


@dataclass(frozen=True, kw_only=True)
class HuberLoss(_RegressionLoss):
    delta: float = 1.0

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise OnwardError(f"delta must be above 0, not {self.delta}.")

    def _penalty(self, error: Value) -> Value:
        return huber(error, self.delta)


def huber(error: Value, delta: float) -> Value:
    near = op.Clip(error, -delta, delta)
    return near * (error - near * 0.5)
