"""Binary cross-entropy: each element of the output is a decision of its own."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from onward.errors import DataError, OnwardError, ShapeError
from onward.frontend.losses.base import (
    Criterion,
    Decisions,
    Predictions,
    Tally,
    float_outputs,
    float_tensors,
    like_output,
    tally,
    widened,
)
from onward.frontend.losses.class_axis import label_axis
from onward.frontend.losses.logits import last_activation
from onward.frontend.tensor import as_value
from onward.frontend.tensor.base import broadcast_shape
from onward.frontend.trace import current_trace
from onward.ir import Array, Value, op

# PyTorch's floor under the logarithm of a probability, and one under the probability that keeps 1/p finite.
_MIN_LOG, _MIN_PROBABILITY = -100.0, 1e-30


@dataclass(frozen=True, eq=False)
class BCELoss(Criterion):
    """Takes probabilities. Where a Sigmoid made them, the loss is computed from its input."""

    weight: ArrayLike | None = None

    def _tally(self, output: Any, target: Value) -> Tally:
        scores, are_logits = self._scores(float_outputs(output)[0])
        pos_weight = getattr(self, "pos_weight", None)
        return tally(binary_losses(scores, target, self.weight, pos_weight, are_logits=are_logits))

    def _correct(self, output: Any, target: Value) -> Tally:
        scores, are_logits = self._scores(float_outputs(output)[0])
        return tally((scores > (0 if are_logits else 0.5)).equal(_targets(target, scores) > 0.5))

    def _decisions(self, output: Any, target: Value) -> Decisions | None:
        scores, are_logits = self._scores(float_outputs(output)[0])
        if scores.shape[1:2] not in ((), (1,)):  # several labels may hold at once
            return None
        return _targets(target, scores) > 0.5, scores > (0 if are_logits else 0.5)

    def _predictions(self, output: Any, target: Value) -> list[Predictions]:
        y = float_tensors(output)[0]
        (scores, are_logits), axis = self._scores(y.value), label_axis(y)
        logits = scores if are_logits else _floored_log(scores) - _floored_log(1 - scores)
        columns = 1 if axis is None else y.shape[axis]
        rows = (x if axis is None else x.moveaxis(axis, -1) for x in (logits, _targets(target, scores)))
        return [Predictions("labels", *(x.reshape((x.size // columns, columns)) for x in rows))]

    def _scores(self, y: Value) -> tuple[Value, bool]:
        """The scores, and whether they are logits."""
        return from_probabilities(y)


@dataclass(frozen=True, eq=False, kw_only=True)
class BCEWithLogitsLoss(BCELoss):
    """Takes logits, unless the model ends in an activation that has made probabilities of them."""

    pos_weight: ArrayLike | None = None

    def _scores(self, y: Value) -> tuple[Value, bool]:
        if last := last_activation(y, "Softmax", "LogSoftmax"):
            return widened(y) if last.activation.op == "Softmax" else op.Exp(widened(y)), False
        last = last_activation(y, "Sigmoid")
        return widened(last.logits() if last else y), True


def from_probabilities(y: Value) -> tuple[Value, bool]:
    """The logits behind `y` if a Sigmoid made it, or else `y`, and whether they are logits."""
    if last := last_activation(y, "Sigmoid"):
        return widened(last.logits()), True
    if last_activation(y, "Conv", "Gemm", "MatMul"):
        raise OnwardError("BCELoss takes probabilities, but the model ends in logits. Use BCEWithLogitsLoss.")
    return widened(y), False


def binary_losses(scores: Value, target: Value, weight: Any, pos_weight: Any, *, are_logits: bool) -> Value:
    wanted = _targets(target, scores)
    current_trace().check(target, _require_probabilities)
    positive = _weighted(wanted, "pos_weight", pos_weight)
    if are_logits:
        # -log(p) is softplus(z) - z, and -log(1 - p) is softplus(z).
        soft = op.Softplus(scores)
        losses = (soft if positive is wanted else soft * (1 - wanted + positive)) - positive * scores
    else:
        losses = -(positive * _floored_log(scores) + (1 - wanted) * _floored_log(1 - scores))
    return _weighted(losses, "weight", weight)


def _targets(target: Value, scores: Value) -> Value:
    advice = ' Binary cross-entropy needs a target for each score. For class labels, use "cross_entropy".'
    return like_output(target, scores, advice)


def _weighted(x: Value, name: str, weight: ArrayLike | None) -> Value:
    if weight is None:
        return x
    factors = as_value(weight).astype(x.dtype)
    if broadcast_shape(x.shape, factors.shape) != x.shape:
        raise ShapeError(f"{name} is {factors.type}, which is larger than the model's output, {x.type}.")
    return x * factors


def _floored_log(p: Value) -> Value:
    return op.Where(p < _MIN_PROBABILITY, _MIN_LOG, op.Log(op.Clip(p, _MIN_PROBABILITY)))


def _require_probabilities(batch: Array) -> None:
    for extreme in (batch.item(batch.argmin()), batch.item(batch.argmax())) if batch.size else ():
        if not 0 <= extreme <= 1:
            raise DataError(f"Binary cross-entropy takes targets from 0 to 1, not {extreme}.")
