"""Collects the statistics of metrics over batches and ranks."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import safetensors.numpy

from onward.data import DataInfo
from onward.data.targets import arrays_in, map_arrays
from onward.errors import OnwardError
from onward.frontend.losses import Loss
from onward.ir import Array
from onward.runtime import World
from onward.training.metrics.formulas import FORMULAS, Formula, Rows
from onward.training.metrics.metric import Metric
from onward.training.metrics.observer import Observer, Seen
from onward.training.score import Score

# For each batch, a list of arrays.
_Statistics = list[list[Array]]


class Meter:
    """`add` takes this rank's batches, and `read` gives the figures of all ranks and starts anew."""

    def __init__(self, metrics: Sequence[Metric], loss: Loss, info: DataInfo | None, target: Any) -> None:
        """`info` has the units of a table's labels. `target` is a sample, the same on all ranks."""
        self._metrics = metrics
        # A language model's loss never holds all logits, and its mean is all that perplexity needs.
        is_likelihood = getattr(loss, "is_log_likelihood", False)
        self._from_loss = [m for m in metrics if is_likelihood and m.formula is FORMULAS["perplexity"]]
        kinds = {k for m in metrics if m.formula and m not in self._from_loss for k in m.formula.kinds}
        kinds |= {"labels"} if "classes" in kinds else set()  # a single label stands for two classes
        keeps_output = not all(metric.formula for metric in metrics)
        self.observer = Observer(frozenset(kinds), keeps_output, _is_one_hot(target))
        labels = info.table.labels if info and info.table and not info.class_names else ()
        self._means, self._stds = np.reshape(
            [(c.mean, c.std) for c in labels if c.kind == "number"], (-1, 2)
        ).T
        self._statistics: dict[str, _Statistics] = {}
        self._form: Any = None

    def add(self, score: Score, seen: Seen, target: Any) -> None:
        """Raises if a metric does not suit the batch."""
        readings = [
            (position, self._tidied(Rows(kind, y, wanted))) for position, kind, y, wanted in seen.rows
        ]
        for metric in self._metrics:
            if metric in self._from_loss:
                found = [[np.array(score.total), np.array(score.count)]]
            elif formula := metric.formula:
                found = _statistics(metric, formula, readings, score, seen.offered)
            else:
                found = [self._own_statistics(metric, seen.output, target)]
            for fresh in found:
                held = self._statistics.setdefault(metric.name, [])
                held.append(_summed([held.pop(), fresh]) if held and _adds(metric) else fresh)

    def read(self, world: World) -> dict[str, float]:
        gathered = [(m, _gathered(self._statistics.pop(m.name, []), world)) for m in self._metrics]
        figures: dict[str, float] = world.on_rank_zero(
            lambda: {m.name: self._figure(m, batches) for m, batches in gathered if batches or not m.optional}
        )
        return figures

    def clear(self) -> None:
        self._statistics.clear()

    def _own_statistics(self, metric: Metric, output: Any, target: Any) -> list[Array]:
        if isinstance(output, np.ndarray) and isinstance(target, np.ndarray) and output.size == target.size:
            output, target = self._in_units(output), self._in_units(target)
        if metric.per_batch:
            return [np.asarray(metric.per_batch(output, target), np.float64)]
        self._form = output, target
        # Copied, since a loader may fill the same memory again.
        return [np.array(array, ndmin=1) for array in arrays_in(self._form)]

    def _figure(self, metric: Metric, batches: _Statistics) -> float:
        if not batches:
            return math.nan
        if _adds(metric):
            result = metric.function(*_summed(batches))
        else:
            joined = map(_joined, zip(*batches, strict=True))
            result = metric.function(
                *(joined if metric.formula else map_arrays(lambda _: next(joined), self._form))
            )
        if isinstance(result, tuple) and len(result) == 2:  # a sum and a count, as a loss may return
            result = np.sum(result[0]) / np.sum(result[1])
        if np.asarray(result).dtype.kind not in "biuf":
            raise OnwardError(f"The metric {metric} returns a {type(result).__name__}. Return a number.")
        return float(np.mean(result, dtype=np.float64))

    def _tidied(self, rows: Rows) -> Rows:
        kind, scores, target = rows
        if kind == "values":
            return Rows(kind, *(self._in_units(array.astype(np.float64)) for array in (scores, target)))
        if kind == "labels" and (target.max() > 1 or (target[target < 0] % 1).any()):
            return rows._replace(kind="neither")
        if kind == "labels" and scores.shape[1] == 1:
            kind, scores = "classes", np.column_stack([np.zeros_like(scores), scores])
            target = np.where(target < 0, -1, target > 0.5).ravel()
        if kind == "classes" and not (kept := (target >= 0) & (target < scores.shape[1])).all():
            scores, target = scores[kept], target[kept]
        return Rows(kind, scores, target)

    def _in_units(self, array: Array) -> Array:
        """Undoes the standardising of a table's labels."""
        if array.size != len(array) * len(self._stds):
            return array
        scaled: Array = array.reshape(len(array), -1) * self._stds + self._means
        return scaled.reshape(array.shape)


def _statistics(
    metric: Metric,
    formula: Formula,
    readings: list[tuple[int, Rows]],
    score: Score,
    offered: set[tuple[str, int]],
) -> _Statistics:
    suited = [
        (position, rows)
        for position, rows in readings
        if rows.kind in formula.kinds and rows.scores.shape[1] >= formula.fewest_columns
    ]
    # Under a loss of the user's own, any numbers from 0 to 1 could be labels, but integers surely are.
    suited = [(position, rows) for position, rows in suited if rows.kind == "classes"] or suited
    if len({position for position, _ in suited}) > 1:
        raise OnwardError(
            f"The metric {metric} suits several of the targets. Give a function that picks one."
        )
    if not suited and formula is FORMULAS["accuracy"] and score.labelled:  # as under a ranking loss
        return [[np.array(score.correct), np.array(score.labelled)]]
    if not (suited or metric.optional):
        # Where it was not clear what the targets are, a look at them may have ruled a kind out.
        ruled_out = {"labels"} if any(rows.kind == "neither" for _, rows in readings) else set()
        kinds = [(kind, columns) for kind, columns in offered if kind not in ruled_out]
        others = [
            name
            for name, other in FORMULAS.items()
            if any(kind in other.kinds and columns >= other.fewest_columns for kind, columns in kinds)
        ]
        advice = (
            f"Use {', '.join(others)} or a function." if others else "Choose another, or give a function."
        )
        raise OnwardError(f"The metric {metric} does not suit this task: it needs {formula.needs}. {advice}")
    return [formula.statistics(rows) for _, rows in suited if len(rows.target)]


def _adds(metric: Metric) -> bool:
    return metric.formula.adds if metric.formula else metric.per_batch is not None


def _summed(batches: _Statistics) -> list[Array]:
    return [np.sum(arrays, axis=0) for arrays in zip(*batches, strict=True)]


def _joined(arrays: Iterable[Array]) -> Array | list[Array]:
    """One array, or a list of rows if the batches differ in shape, as padded texts do."""
    if len({array.shape[1:] for array in arrays}) > 1:
        return [row for array in arrays for row in array]
    return np.concatenate(list(arrays))


def _gathered(batches: _Statistics, world: World) -> _Statistics:
    """On rank 0, the batches of all ranks in the order of the data."""
    if world.world_size == 1:
        return batches
    named = {
        f"{i}.{j}": np.asarray(a, order="C") for i, batch in enumerate(batches) for j, a in enumerate(batch)
    }
    content = np.frombuffer(safetensors.numpy.save(named), np.uint8)
    layouts = world.share([len(content), [len(batch) for batch in batches]])
    contents = world.gather(np.resize(content, max(size for size, _ in layouts)))
    ranks = []
    for (size, lengths), padded in zip(layouts, () if contents is None else contents, strict=False):
        arrays = safetensors.numpy.load(padded[:size].tobytes())
        ranks.append([[arrays[f"{i}.{j}"] for j in range(length)] for i, length in enumerate(lengths)])
    return [batch for turn in zip_longest(*ranks) for batch in turn if batch is not None]


def _is_one_hot(target: Any) -> bool:
    if not isinstance(target, np.ndarray) or target.dtype.kind != "f" or target.ndim < 2:
        return False
    return any(target.shape[axis] > 1 and np.allclose(target.sum(axis), 1, atol=1e-3) for axis in (1, -1))
