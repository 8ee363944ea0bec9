"""Losses. Each is a sum and a count, so that uneven batches and masked targets add up exactly."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

from onward.errors import OnwardError, ShapeError
from onward.frontend.losses.base import Criterion, Decisions, Mean, Tally, correct_under, decisions_under
from onward.frontend.losses.binary import BCEWithLogitsLoss
from onward.frontend.losses.classes import IGNORED, CrossEntropyLoss
from onward.frontend.losses.ranking import MarginRankingLoss
from onward.frontend.losses.regression import HuberLoss, L1Loss, MSELoss
from onward.frontend.losses.several import LossPerTarget
from onward.frontend.tensor import Tensor, as_value
from onward.ir import constant, op
from onward.ir.types import FLOAT32

__all__ = [
    "IGNORED",
    "LOSSES",
    "Loss",
    "count_correct",
    "decisions",
    "find_loss",
    "sum_and_count",
    "terms_of",
]

# (the model's output, the target) -> unreduced losses, or (sum, count), or a dict of those by name
Loss = Callable[[Any, Any], Any]
LossLike = str | Loss | Sequence[str | Loss] | Mapping[str, str | Loss]

LOSSES: dict[str, Loss] = {
    "cross_entropy": CrossEntropyLoss(),
    "binary_cross_entropy": BCEWithLogitsLoss(),
    "bce": BCEWithLogitsLoss(),
    "mse": MSELoss(),
    "l1": L1Loss(),
    "huber": HuberLoss(),
    "margin_ranking": MarginRankingLoss(),
}


def find_loss(loss: LossLike) -> Loss:
    if isinstance(loss, Mapping):
        return LossPerTarget({name: find_loss(each) for name, each in loss.items()})
    if isinstance(loss, tuple | list):
        return LossPerTarget(tuple(map(find_loss, loss)))
    if isinstance(loss, type):
        raise OnwardError(f"The loss is a class. Pass an instance: {loss.__name__}().")
    if callable(loss):
        return loss
    name = str(loss).lower().replace("-", "_")
    if name not in LOSSES:
        raise OnwardError(f"There is no loss {loss!r}. Use one of {', '.join(LOSSES)}, or a function.")
    return LOSSES[name]


def terms_of(result: Any) -> dict[str, Any]:
    """The named terms in what a loss function returned."""
    if not isinstance(result, Mapping):
        return {}
    return {str(name): tuple(map(Tensor, sum_and_count(term))) for name, term in result.items()}


def sum_and_count(result: Any) -> Tally:
    """What a loss function returned, as two float32 scalars. The mean of terms is the sum of their means."""
    if isinstance(result, Mapping) and result:
        tallies = list(map(sum_and_count, result.values()))
        count = op.Max(*(count for _, count in tallies))
        parts = (total * op.Where(own > 0, count / own, 0) for total, own in tallies)
        return reduce(add, parts), count
    if isinstance(result, Mean):
        return result.value.astype(FLOAT32) * result.count, result.count
    if isinstance(result, Tensor):
        return result.value.astype(FLOAT32).sum(), constant(result.value.size, FLOAT32)
    if isinstance(result, tuple) and len(result) == 2:
        total, count = (as_value(part).astype(FLOAT32).sum() for part in result)
        return total, count
    raise OnwardError(
        f"A loss returns a tensor of losses or (sum, count), or a dict of those, not {type(result).__name__}."
    )


def count_correct(output: Any, target: Any, loss: Loss | None = None) -> Tally | None:
    """How many decisions the output gets right and how many there are, if the task is one of deciding."""
    if not isinstance(target, Tensor):
        return None
    if isinstance(loss, Criterion):
        return correct_under(loss, output, target)
    try:  # Under a user's function, integers that fit the output are taken for class labels.
        return None if target.value.is_float else correct_under(CrossEntropyLoss(), output, target)
    except ShapeError:
        return None


def decisions(output: Any, target: Tensor, loss: Loss) -> Decisions | None:
    """The true and the chosen classes, where `count_correct` has found decisions."""
    return decisions_under(loss if isinstance(loss, Criterion) else CrossEntropyLoss(), output, target)
