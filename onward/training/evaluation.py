"""Scores a model on data in inference mode, with its metrics and its confusion matrix."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from onward.data import DataInfo, Dataset, Samples
from onward.errors import DataError
from onward.frontend.inputs import count_rows, inputs_of
from onward.ir import Array
from onward.runtime import World, exclusive
from onward.training.exchange.rank_checks import require_same
from onward.training.feeds import BatchFeed, Feed, RowFeed, rows_or_batches
from onward.training.metrics import Metric
from onward.training.metrics.meter import Meter
from onward.training.preparation.card import card_of
from onward.training.preparation.stored import read_if_frame, rows_to_score
from onward.training.score import FIELDS, Evaluation, Score
from onward.training.step.batch import HostBatch
from onward.training.step.lazy_result import score_of
from onward.training.step.stepper import Stepper

_MOST_PENDING = 1 << 20
_INPUT_ELEMENTS = 1 << 17
_FEWEST_ROWS, _MOST_ROWS = 8, 512
# A token id becomes a whole vector in the first layer.
_ELEMENTS_PER_ID = 16


class Confusion:
    """Sparse, since a model may have as many classes as a language has words."""

    def __init__(self) -> None:
        self._cells = np.zeros((0, 3), np.int64)
        self._pending: list[Array] = []
        self._pending_count = 0

    def read(self, result: Array | Callable[[], Array]) -> Score:
        """Takes a scoring step's result: a score, then the true classes, then the predicted ones."""
        return score_of(lambda: self._count(result())) if callable(result) else score_of(self._count(result))

    def cells(self, world: World) -> Array:
        """A row of true class, predicted class and count for each pair that occurred on any rank."""
        self._merge_pending()
        if world.world_size == 1:
            return self._cells
        shares = world.share(self._cells.ravel().tolist())
        return _summed(np.concatenate([np.array(share, np.int64) for share in shares]).reshape(-1, 3))

    def _count(self, result: Array) -> Array:
        self._pending.append(result[FIELDS:].reshape(2, -1))
        self._pending_count += result.size
        if self._pending_count > _MOST_PENDING:
            self._merge_pending()
        return result

    def _merge_pending(self) -> None:
        true, predicted = np.concatenate([np.zeros((2, 0)), *self._pending], axis=1).astype(np.int64)
        fresh = np.column_stack([true, predicted, np.ones_like(true)])[true >= 0]
        self._cells = _summed(np.concatenate([self._cells, fresh]))
        self._pending, self._pending_count = [], 0


def _summed(cells: Array) -> Array:
    """Adds up the rows that have the same pair of classes."""
    pairs, inverse = np.unique(cells[:, 0] << 32 | cells[:, 1], return_inverse=True)
    counts = np.bincount(inverse, cells[:, 2], len(pairs)).astype(np.int64)
    return np.column_stack([pairs >> 32, pairs & 0xFFFFFFFF, counts])


def evaluate(
    stepper: Stepper,
    data: Any,
    batch_size: int | None,
    metrics: Sequence[Metric],
    info: DataInfo | None = None,
) -> Evaluation:
    data = read_if_frame(data, stepper.model, stepper.loss)
    info = info or info_of(data)
    if isinstance(data, Dataset):
        data = rows_to_score(data, stepper.model)
    feed = feed_for_scoring(stepper, rows_or_batches(data, stepper.model), batch_size)
    if stepper.world.world_size > 1:
        facts = {"the data": feed.describe(), "the batch size": batch_size, "the metrics": repr(metrics)}
        require_same(stepper.world, facts)
    return score_feed(stepper, feed, meter=meter_for(stepper, feed, metrics, info))


def info_of(data: Any) -> DataInfo | None:
    return data.info if isinstance(data, Dataset) else data.read_as if isinstance(data, Samples) else None


def meter_for(stepper: Stepper, feed: Feed, metrics: Sequence[Metric], info: DataInfo | None) -> Meter | None:
    if not metrics:
        return None
    target = feed.samples.target if isinstance(feed, RowFeed) else feed.first().y
    return Meter(metrics, stepper.loss, info or card_of(stepper.model).info, target)


def feed_for_scoring(stepper: Stepper, data: Samples | Iterable[Any], batch_size: int | None = None) -> Feed:
    if not isinstance(data, Samples):
        return BatchFeed(data, stepper.world)
    rows = inference_batch_size(data, stepper.world.world_size) if batch_size is None else batch_size
    return RowFeed(data, rows, stepper.world)


def score_feed(
    stepper: Stepper, feed: Feed, confusion: Confusion | None = None, meter: Meter | None = None
) -> Evaluation:
    """The score over all ranks. `confusion` gets this rank's predictions."""
    stepper.exchange.align()
    read = confusion.read if confusion else score_of
    score, batches = Score(), 0
    # All rows see the same weights. A loader runs unlocked, as its own threads may call a model.
    with exclusive() if isinstance(feed, RowFeed) else nullcontext():
        for x, y, _ in feed.epoch():
            if count_rows(inputs_of(stepper.model, x)):
                score, batches = score + score_batch(stepper, x, y, meter, read), batches + 1
    shares = stepper.world.share([batches, *astuple(score + Score())])
    if not any(share[0] for share in shares):
        raise DataError("Every batch of the data to score is empty. Give at least one row.")
    sums = astuple(sum((Score(*share[1:]) for share in shares), Score()))
    return replace(Evaluation(*sums), metrics=meter.read(stepper.world) if meter else {})


def score_batch(
    stepper: Stepper, x: Any, y: Any, meter: Meter | None, read: Callable[[Any], Score] = score_of
) -> Score:
    if meter is None:
        return stepper.score(x, y, read)
    batch = HostBatch.of(stepper.model, x, y)
    result, seen = stepper.observe(batch, meter.observer)
    meter.add(score := stepper.read_score(result, read), seen, batch.target)
    return score


def inference_batch_size(samples: Samples, ranks: int = 1) -> int:
    """Large enough to be fast, and small enough that the activations take less room than a step's."""
    row = samples.padded().take([0]).inputs.values()
    elements = sum(array.size * (_ELEMENTS_PER_ID if array.dtype == np.int64 else 1) for array in row)
    share = -(-len(samples) // ranks)
    most = min(max(_INPUT_ELEMENTS // elements, _FEWEST_ROWS), _MOST_ROWS, share)
    # A size that divides the rows avoids compiling for a short last batch.
    return next((rows for rows in range(most, most // 2, -1) if share % rows == 0), most)


def check_fit(stepper: Stepper, samples: Samples, rows: int, meter: Meter | None = None) -> Score:
    """Scores a batch with the lowest and highest labels, so that unsuitable data fails before training."""
    extremes = [0]
    if isinstance(samples.target, np.ndarray) and samples.target.dtype.kind == "i":
        labels = samples.target.reshape(len(samples), -1)
        extremes = [int(labels.max(axis=1).argmax()), int(labels.min(axis=1).argmin())]
    batch = samples.take(np.resize(extremes, rows))
    return score_batch(stepper, batch.inputs, batch.target, meter)
