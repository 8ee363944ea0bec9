"""The loss on which of two scores is the higher."""

from dataclasses import dataclass
from typing import Any

from onward.errors import DataError, ShapeError
from onward.frontend.losses.base import Criterion, Tally, float_outputs, like_output, tally, widened
from onward.frontend.trace import current_trace
from onward.ir import Array, Value, op


@dataclass(frozen=True)
class MarginRankingLoss(Criterion):
    """Takes two scores, as two tensors or columns. The target is 1 where the first should win, else -1."""

    margin: float = 0.0

    def _tally(self, output: Any, target: Value) -> Tally:
        current_trace().check(target, _require_signs)
        return tally(op.Clip(self.margin - _lead(output, target), 0))

    def _correct(self, output: Any, target: Value) -> Tally:
        return tally(_lead(output, target) > 0)


def _lead(output: Any, target: Value) -> Value:
    """The score that should be the higher one, minus the other."""
    scores = float_outputs(output)
    if len(scores) == 1 and scores[0].ndim > 1 and scores[0].shape[-1] == 2:
        scores = [scores[0].take(column, axis=-1) for column in (0, 1)]
    if len(scores) < 2 or scores[0].type != scores[1].type:
        found = " and ".join(str(score.type) for score in scores)
        raise ShapeError(f"Margin ranking needs two like tensors, or one with two columns, not {found}.")
    difference = widened(scores[0] - scores[1])
    return difference * like_output(target, difference)


def _require_signs(batch: Array) -> None:
    if (wrong := batch[abs(batch) != 1]).size:
        raise DataError(f"Margin ranking takes targets of 1 (the first score wins) and -1, not {wrong[0]}.")
