"""Cross-entropy over classes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onward.errors import OnwardError, ShapeError
from onward.frontend.losses.base import (
    Criterion,
    Decisions,
    Predictions,
    Tally,
    float_tensors,
    tally,
    widened,
    without_ones,
)
from onward.frontend.losses.class_axis import likeliest_axis, possible_axes
from onward.frontend.losses.logits import last_activation
from onward.frontend.tensor import as_array
from onward.frontend.tensor.indexing import require_below
from onward.ir import Value, constant, op
from onward.ir.types import FLOAT32, INT64

IGNORED = -100
_BINARY = 'For one score and targets of 0 and 1, use the loss "binary_cross_entropy".'


class _Rows(NamedTuple):
    logits: Value  # [rows, classes]
    target: Value  # labels [rows, 1], or probabilities [rows, classes]
    applies: Value | None = None  # where only the batch can tell whether this is the class axis


@dataclass(frozen=True, eq=False)
class CrossEntropyLoss(Criterion):
    """The target holds class labels, or floats of the output's shape that are class probabilities."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    ignore_index: int = IGNORED
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            raise OnwardError(f"label_smoothing must be from 0 to 1, not {self.label_smoothing}.")
        if self.weight is not None:
            weight = as_array(self.weight)
            is_vector = weight.ndim == 1 and weight.dtype.kind in "iuf"
            if not is_vector or not ((weight >= 0) & (weight < np.inf)).all():
                raise OnwardError("weight must be a list of one finite number for each class, none negative.")

    def _tally(self, output: Any, target: Value) -> Tally:
        return self._measured(self._of_rows, output, target)

    def _of_rows(self, logits: Value, rows: Value) -> Tally:
        if rows.is_float:
            return self._of_probabilities(logits, rows.astype(logits.dtype))
        classes = logits.shape[1]
        problem = f"The label {{}} is outside the model's classes, 0 to {classes - 1}."
        require_below(rows, classes, problem, exempt=self.ignore_index)
        return self._of_labels(logits, rows)

    def _of_labels(self, logits: Value, labels: Value) -> Tally:
        kept = self._kept(labels)
        labels = op.Max(labels, 0) if self.ignore_index < 0 else labels.masked(kept)
        # Where, not a multiplication: an ignored row may hold infinities, which would make its gradient NaN.
        log_p = op.LogSoftmax(op.Where(kept, logits, 0), axis=1)
        weight, counted = self._weights(logits), kept.astype(logits.dtype)
        shares = counted if weight is None else counted * weight.take(labels)
        total = -(op.GatherElements(log_p, labels, axis=1) * shares).sum()
        if smoothing := self.label_smoothing:
            spread = ((log_p if weight is None else log_p * weight).sum(1, keepdims=True) * counted).sum()
            total = total * (1 - smoothing) - spread * (smoothing / logits.shape[1])
        return total, shares.sum()

    def _of_probabilities(self, logits: Value, wanted: Value) -> Tally:
        if smoothing := self.label_smoothing:
            wanted = wanted * (1 - smoothing) + smoothing / logits.shape[1]
        if (weight := self._weights(logits)) is not None:
            wanted = wanted * weight
        return -(op.LogSoftmax(logits, axis=1) * wanted).sum(), constant(logits.shape[0], FLOAT32)

    def _correct(self, output: Any, target: Value) -> Tally:
        return self._measured(self._correct_rows, output, target)

    def _correct_rows(self, logits: Value, rows: Value) -> Tally:
        chosen = op.ArgMax(logits, axis=1)
        if rows.is_float:
            return tally(chosen.equal(op.ArgMax(rows, axis=1)))
        kept = self._kept(rows) & (rows < logits.shape[1])  # a user's own loss may ignore a label like 255
        return (chosen.equal(rows) & kept).astype(FLOAT32).sum(), kept.astype(FLOAT32).sum()

    def _decisions(self, output: Any, target: Value) -> Decisions:
        found = self._predictions(output, target)
        wanted, chosen = [p.target for p in found], [op.ArgMax(p.scores, axis=1, keepdims=0) for p in found]
        return op.Concat(*wanted, axis=0), op.Concat(*chosen, axis=0)

    def _predictions(self, output: Any, target: Value) -> list[Predictions]:
        found = []
        for logits, rows, applies in self._by_row(output, target):
            labels = op.ArgMax(rows, axis=1) if rows.is_float else op.Where(self._kept(rows), rows, -1)
            kept = labels < logits.shape[1] if applies is None else applies
            found.append(Predictions("classes", logits, op.Where(kept, labels, -1).reshape(logits.shape[:1])))
        return found

    def _measured(self, measure: Callable[[Value, Value], Tally], output: Any, target: Value) -> Tally:
        first, *others = self._by_row(output, target)
        total, count = measure(first.logits, first.target)
        for logits, rows, applies in others:
            other = measure(logits, rows)
            total, count = op.Where(applies, other[0], total), op.Where(applies, other[1], count)
        return total, count

    def _by_row(self, output: Any, target: Value) -> list[_Rows]:
        """The scores and the target as rows.

        If the class axis of probabilities is in doubt, there are two candidates, and the step uses the one
        along which they add up to 1.
        """
        scores = float_tensors(output)[0]
        y, axes = scores.value, _fitting_axes(scores.value, target)
        if self.weight is not None:
            axes = [axis for axis in axes if y.shape[axis] == as_array(self.weight).size] or axes
        axis = likeliest_axis(scores, axes)
        if axis == axes[0] or not target.is_float:
            return [_along(axis, y, target)]
        first, last = (op.Abs(widened(target).sum(each) - 1).mean() for each in axes)
        return [_along(axes[0], y, target, first < last), _along(axis, y, target, ~(first < last))]

    def _kept(self, labels: Value) -> Value:
        return labels >= 0 if self.ignore_index < 0 else ~labels.equal(self.ignore_index)

    def _weights(self, logits: Value) -> Value | None:
        if self.weight is None:
            return None
        weight = constant(as_array(self.weight), logits.dtype)
        if weight.size != logits.shape[1]:
            raise ShapeError(
                f"The loss has {weight.size} class weights, but the model {logits.shape[1]} classes."
            )
        return weight


def _along(axis: int, y: Value, target: Value, applies: Value | None = None) -> _Rows:
    last = last_activation(y, "Softmax", "LogSoftmax", "Sigmoid")
    if last and (last.activation.op == "Sigmoid" or last.normalises(axis)):
        y = last.logits()
    shape = (y.size // y.shape[axis], y.shape[axis])
    logits = widened(y).moveaxis(axis, -1).reshape(shape)
    if applies is not None:  # or infinities could make NaN of the unused candidate's gradient
        logits = op.Where(applies, logits, 0)
    if target.is_float:
        return _Rows(logits, target.moveaxis(axis, -1).reshape(shape), applies)
    return _Rows(logits, target.astype(INT64).reshape((shape[0], 1)))


def _fitting_axes(y: Value, target: Value) -> list[int]:
    """Of axis 1 and the last, those that the target's shape allows to hold the classes."""
    mismatch = f"The target is {target.type} and the model's output is {y.type}."
    axes = possible_axes(y)
    if not axes:
        raise ShapeError(f"{mismatch} Cross-entropy needs a score for each of two or more classes. {_BINARY}")
    if target.is_float:
        if target.shape != y.shape:
            raise ShapeError(
                f"{mismatch} Cross-entropy takes integer labels, or probabilities of the output's shape. "
                'For regression, use the loss "mse".'
            )
        return axes
    labels = without_ones(target.shape)
    if fitting := [axis for axis in axes if without_ones(y.shape[:axis] + y.shape[axis + 1 :]) == labels]:
        return fitting
    if y.ndim == 2 and target.size == y.shape[0]:
        return [1]
    one_hot = f" Give one-hot rows as floats. {_BINARY}" if labels == without_ones(y.shape) else ""
    raise ShapeError(f"{mismatch} Cross-entropy needs one label for each row of class scores.{one_hot}")
