"""Scoring a model on data, in inference mode."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import astuple
from typing import Any

import numpy as np

from onward.data import Dataset, Samples
from onward.errors import DataError
from onward.frontend.inputs import count_rows, inputs_of
from onward.runtime import exclusive
from onward.training.confusion import Confusion
from onward.training.exchange.rank_checks import require_same
from onward.training.feeds import BatchFeed, Feed, RowFeed, rows_or_batches
from onward.training.preparation.stored import rows_to_score
from onward.training.score import Score
from onward.training.step.lazy_result import score_of
from onward.training.step.stepper import Stepper

_INPUT_ELEMENTS = 1 << 17
_FEWEST_ROWS, _MOST_ROWS = 8, 512
# A token id becomes a whole vector in the first layer.
_ELEMENTS_PER_ID = 16


def evaluate(stepper: Stepper, data: Any, batch_size: int | None) -> Score:
    if isinstance(data, Dataset):
        data = rows_to_score(data, stepper.model)
    feed = feed_for_scoring(stepper, rows_or_batches(data, stepper.model), batch_size)
    if stepper.world.world_size > 1:
        require_same(stepper.world, {"the data": feed.describe(), "the batch size": batch_size})
    return score_feed(stepper, feed)


def feed_for_scoring(stepper: Stepper, data: Samples | Iterable[Any], batch_size: int | None = None) -> Feed:
    if not isinstance(data, Samples):
        return BatchFeed(data, stepper.world)
    rows = inference_batch_size(data, stepper.world.world_size) if batch_size is None else batch_size
    return RowFeed(data, rows, stepper.world)


def score_feed(stepper: Stepper, feed: Feed, confusion: Confusion | None = None) -> Score:
    """The score over all ranks. `confusion` gets this rank's predictions."""
    stepper.exchange.align()
    read = confusion.read if confusion else score_of
    score, batches = Score(), 0
    # All rows see the same weights. A loader runs unlocked, as its own threads may call a model.
    with exclusive() if isinstance(feed, RowFeed) else nullcontext():
        for x, y, _ in feed.epoch():
            if count_rows(inputs_of(stepper.model, x)):
                score, batches = score + stepper.score(x, y, read), batches + 1
    *sums, batches = stepper.world.sum(np.array([*astuple(score), batches], np.float64)).tolist()
    if not batches:
        raise DataError("Every batch of the data to score is empty. Give at least one row.")
    return Score(*sums)


def inference_batch_size(samples: Samples, ranks: int = 1) -> int:
    """Large enough to be fast, and small enough that the activations take less room than a step's."""
    row = samples.take([0]).inputs.values()
    elements = sum(array.size * (_ELEMENTS_PER_ID if array.dtype == np.int64 else 1) for array in row)
    share = -(-len(samples) // ranks)
    most = min(max(_INPUT_ELEMENTS // elements, _FEWEST_ROWS), _MOST_ROWS, share)
    # A size that divides the rows avoids compiling for a short last batch.
    return next((rows for rows in range(most, most // 2, -1) if share % rows == 0), most)


def check_fit(stepper: Stepper, samples: Samples, rows: int) -> None:
    """Scores a batch with the lowest and highest labels, so that unsuitable data fails before training."""
    extremes = [0]
    if samples.target is not None and samples.target.dtype.kind == "i":
        labels = samples.target.reshape(len(samples), -1)
        extremes = [int(labels.max(axis=1).argmax()), int(labels.min(axis=1).argmin())]
    batch = samples.take(np.resize(extremes, rows))
    stepper.score(batch.inputs, batch.target)
