"""Batches for a language model: rows end to end in one sequence, so that no work goes into padding.

A batch has `input_ids`, `positions` and `starts` of [sequences, tokens]. A token sees those from its start up
to itself, and the first `shared` ones. The loss reads the tokens `picked` from all, which must give `labels`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onward.data.language.lengths import rounded_up
from onward.data.order import batches
from onward.data.samples import Batch, Samples
from onward.data.tokenizer import IDS
from onward.ir import Array

COUNTED, NO_TOKEN = "counted", -1
# "shared" also computes a beginning that all rows have, such as a system prompt, only once.
Layout = Literal["rows", "packed", "shared"]

_UPDATES_BALANCED, _ROWS_AT_ONCE, _STEP = 256, 256, 16
# Each size is compiled, so they are few. They are multiples of what an average batch needs.
_SIZES = (0.5, 1, 1.25, 1.6)
_SPARE_TOKENS, _SPARE_LABELS = 1.02, 1.5


def packed(samples: Samples, layout: Layout) -> Samples:
    lengths, labels, prefix = [], 0, None
    for batch in batches(samples, _ROWS_AT_ONCE):
        ids = batch.inputs[IDS]
        lengths.append((ids != NO_TOKEN).sum(1) - 1)  # the last token is only a label
        labels += batch.inputs[COUNTED][:, 1:].sum()
        prefix = ids[0] if prefix is None else prefix
        prefix = prefix[: common_prefix(prefix, *ids)]
    every = np.concatenate(lengths)
    shared = min(0 if prefix is None else len(prefix), every.min()) if layout == "shared" else 0
    return samples.with_batching(Packing(layout, every.mean(), shared, labels / len(every)), every)


def common_prefix(*rows: Sequence[int] | Array) -> int:
    length = min(map(len, rows))
    is_same = (np.array([row[:length] for row in rows]) == rows[0][:length]).all(0)
    return length if is_same.all() else int(is_same.argmin())


@dataclass(frozen=True)
class Packing:
    """The numbers are those of an average row: its tokens, those that it shares, and its labels."""

    layout: Layout
    tokens: float
    shared: int
    labels: float

    def arrange(self, order: Array, lengths: Array, update: int, generator: np.random.Generator) -> Array:
        """Puts long rows with short ones, so that nearly all updates have one size."""
        whole, groups = order[: len(order) // update * update], []
        for part in np.array_split(
            whole.reshape(-1, update), max(1, len(whole) // update // _UPDATES_BALANCED)
        ):
            ranked = part.ravel()[np.argsort(-lengths[part.ravel()], kind="stable")].reshape(
                update, len(part)
            )
            for turn in range(1, update):
                ranked[turn, np.argsort(lengths[ranked[:turn]].sum(0), kind="stable")] = ranked[turn].copy()
            groups.append(generator.permuted(generator.permutation(ranked.T), axis=1).ravel())
        return np.concatenate([*groups, order[len(whole) :]])

    def __call__(self, batch: Batch) -> Batch:
        ids, count = batch.inputs[IDS], len(batch)
        lengths = (ids != NO_TOKEN).sum(1) - 1
        row, position = np.nonzero(np.arange(ids.shape[1]) < lengths[:, None])
        shared = min(common_prefix(*ids), lengths.min()) if self.layout == "shared" and count > 1 else 0
        if self.layout == "rows" or not count:
            shape = count, min(_fitting(lengths.max(initial=0), self.tokens * 1.25), ids.shape[1])
            firsts = np.arange(count) * shape[1]
        else:
            usual = count * (self.tokens - self.shared) * _SPARE_TOKENS + self.shared
            shape = 1, _fitting(shared + (lengths - shared).sum(), usual)
            firsts = np.cumsum(lengths - shared) - (lengths - shared)
        places = position + np.where(position < shared, 0, firsts[row])
        # Padding sees itself alone.
        starts = np.broadcast_to(np.arange(shape[1]), shape).copy()
        inputs = {IDS: np.zeros(shape, np.int64), "positions": np.zeros(shape, np.int64), "starts": starts}
        own_starts = np.where(position < shared, 0, (firsts[row] + shared) % shape[1])
        for array, values in zip(inputs.values(), (ids[row, position], position, own_starts), strict=True):
            array.flat[places] = values
        is_counted = batch.inputs[COUNTED][row, position + 1] > 0
        wanted = int(is_counted.sum())
        size = count and max(
            wanted, min(_fitting(wanted, count * self.labels * _SPARE_LABELS, (1,)), starts.size)
        )
        inputs["shared"] = np.full((shape[0], 1), shared, np.int64)
        inputs["picked"] = np.pad(places[is_counted], (0, size - wanted))
        inputs["labels"] = np.pad(
            ids[row, position + 1][is_counted], (0, size - wanted), constant_values=NO_TOKEN
        )
        return Batch(inputs, None)


def _fitting(needed: int, usual: float, factors: Sequence[float] = _SIZES) -> int:
    """The smallest size that is enough. Beyond `factors`, each is half as large again as the last."""
    sizes = [rounded_up(usual * factor, _STEP) for factor in factors]
    while sizes[-1] < needed:
        sizes.append(rounded_up(1.5 * sizes[-1] + 1, _STEP))
    return next(size for size in sizes if size >= needed)
