"""The metrics with names. Each reduces a batch to statistics, from which the exact figure follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onward.ir import Array

_TOP = 5


class Rows(NamedTuple):
    """A row is a sample, a pixel or a token.

    `scores` is [rows, columns]. For the kind "classes", `target` is [rows] and ignored rows are gone. For
    "labels" and "values" it is like `scores`, and a negative label is ignored.
    """

    kind: str
    scores: Array
    target: Array


@dataclass(frozen=True)
class Formula:
    kinds: tuple[str, ...]
    needs: str  # completes the sentence "The metric NAME needs ..."
    statistics: Callable[[Rows], list[Array]]
    finish: Callable[..., float]
    maximize: bool = True
    percent: bool = True
    adds: bool = True  # whether the batches' statistics are summed, or else concatenated
    fewest_columns: int = 1

    def __call__(self, *statistics: Array) -> float:
        with np.errstate(all="ignore"):
            return float(self.finish(*statistics))


def _correct(rows: Rows) -> list[Array]:
    kind, scores, target = rows
    right = scores.argmax(1) == target if kind == "classes" else ((scores > 0) == (target > 0.5))[target >= 0]
    return [right.sum(), np.array(right.size)]


def _in_top(rows: Rows) -> list[Array]:
    """Ties go to the lower class, as in argmax, so that constant scores are not always right."""
    _, scores, target = rows
    own = np.take_along_axis(scores, target[:, None], 1)
    is_earlier = np.arange(scores.shape[1]) < target[:, None]
    ahead = ~np.where(is_earlier, scores < own, scores <= own)
    return [(ahead.sum(1) < _TOP).sum(), np.array(len(target))]


def _overlaps(rows: Rows) -> list[Array]:
    """For each class, the true positives, and the true rows plus the predicted ones."""
    kind, scores, target = rows
    if kind == "labels":
        true, chosen = target > 0.5, (scores > 0) & (target >= 0)
        return [(true & chosen).sum(0), true.sum(0) + chosen.sum(0)]
    chosen = scores.argmax(1)
    hits, *sizes = (
        np.bincount(c, minlength=scores.shape[1]) for c in (target[chosen == target], target, chosen)
    )
    return [hits, sizes[0] + sizes[1]]


def _positive_overlaps(rows: Rows) -> list[Array]:
    """Of two classes only the second counts, as in scikit-learn."""
    is_binary = rows.kind == "classes" and rows.scores.shape[1] == 2
    return [counts[1:] if is_binary else counts for counts in _overlaps(rows)]


def _mean_where(values: Array, defined: Array) -> float:
    return float(values[defined].mean()) if defined.any() else math.nan


def _log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float64) - scores.max(1, keepdims=True)
    log_p: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return log_p


def _surprise(rows: Rows) -> list[Array]:
    log_p = np.take_along_axis(_log_softmax(rows.scores), rows.target[:, None], 1)
    return [-log_p.sum(), np.array(len(log_p))]


def _ranked(rows: Rows) -> list[Array]:
    """A score for each class against the rest, and 1 for a yes, 0 for a no or -1 if it is ignored."""
    kind, scores, target = rows
    if kind == "labels":
        return [scores, np.where(target < 0, -1, target > 0.5).astype(np.int8)]
    if scores.shape[1] == 2:
        return [scores[:, 1:] - scores[:, :1], target[:, None].astype(np.int8)]
    return [_log_softmax(scores), (target[:, None] == np.arange(scores.shape[1])).astype(np.int8)]


def _area_under_roc(scores: Array, truth: Array) -> float:
    """The share of pairs of a yes and a no that are in the right order. A tie counts half."""
    areas = np.full(scores.shape[1], np.nan)
    for column, (score, true) in enumerate(zip(scores.T, truth.T, strict=True)):
        yes, no = score[true == 1], np.sort(score[true == 0])
        below = sum(np.searchsorted(no, yes, side).sum(dtype=np.float64) for side in ("left", "right"))
        areas[column] = below / (2 * len(yes) * len(no))
    return math.nan if np.isnan(scores).any() else _mean_where(areas, ~np.isnan(areas))


def _errors(power: int) -> Callable[[Rows], list[Array]]:
    return lambda rows: [(abs(rows.scores - rows.target) ** power).sum(), np.array(rows.target.size)]


def _moments(rows: Rows) -> list[Array]:
    """Deviations from the batch's own mean, since plain sums of squares cancel where the mean is large."""
    _, scores, target = rows
    mean = target.mean(0)
    squares = [((target - centre) ** 2).sum(0)[None] for centre in (mean, scores)]
    return [np.array([[len(target)]]), mean[None], *squares]


def _r2(counts: Array, means: Array, deviations: Array, errors: Array) -> float:
    mean = (counts * means).sum(0) / counts.sum()
    spread = deviations.sum(0) + (counts * (means - mean) ** 2).sum(0)
    return _mean_where(1 - errors.sum(0) / spread, spread > counts.sum() * (mean * 1e-12) ** 2)


_DECISIONS = ("classes", "labels"), "class labels, or labels that are each a yes or a no"
_VALUES = ("values",), "numbers as targets, under a regression loss"
_F1 = Formula(*_DECISIONS, _positive_overlaps, lambda hits, sizes: _mean_where(2 * hits / sizes, sizes > 0))

FORMULAS = {
    "accuracy": Formula(*_DECISIONS, _correct, np.divide),
    "top5": Formula(("classes",), "labels of more than five classes", _in_top, np.divide, fewest_columns=6),
    "f1": _F1,
    "auc": Formula(*_DECISIONS, _ranked, _area_under_roc, percent=False, adds=False),
    "rmse": Formula(*_VALUES, _errors(2), lambda total, n: np.sqrt(total / n), maximize=False, percent=False),
    "mae": Formula(*_VALUES, _errors(1), np.divide, maximize=False, percent=False),
    "r2": Formula(*_VALUES, _moments, _r2, percent=False, adds=False),
    "miou": Formula(
        *_DECISIONS, _overlaps, lambda hits, sizes: _mean_where(hits / (sizes - hits), sizes > 0)
    ),
    "dice": _F1,
    "perplexity": Formula(
        ("classes",),
        "class labels, such as the next token",
        _surprise,
        lambda total, n: np.exp(total / n),
        maximize=False,
        percent=False,
    ),
}
