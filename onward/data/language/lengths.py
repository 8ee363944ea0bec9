"""Batches of texts that are padded little, in a few lengths, since each length is compiled."""

from dataclasses import dataclass

import numpy as np

from onward.data.samples import Batch
from onward.ir import Array

_LENGTH_STEP, _BUCKETS = 8, 4
_UPDATES_SORTED = 50  # sorting more would put the same rows together in every epoch


def rounded_up(length: float, step: int = _LENGTH_STEP) -> int:
    return int(-(-length // step) * step)


@dataclass(frozen=True)
class Bucketing:
    """Puts texts of like length together, and cuts off the padding that all of a batch have.

    `mask` names the input that is 1 at real tokens. With `cuts_target`, each token has a label.
    """

    mask: str
    cuts_target: bool

    def arrange(self, order: Array, lengths: Array, update: int, generator: np.random.Generator) -> Array:
        whole = order[: len(order) // update * update]
        parts = np.split(whole, range(_UPDATES_SORTED * update, len(whole), _UPDATES_SORTED * update))
        ranked = np.concatenate([part[np.argsort(lengths[part], kind="stable")] for part in parts])
        return np.concatenate(
            [generator.permutation(ranked.reshape(-1, update)).ravel(), order[len(whole) :]]
        )

    def __call__(self, batch: Batch) -> Batch:
        mask = batch.inputs[self.mask]
        length = rounded_up(used_lengths(mask).max(initial=1), rounded_up(mask.shape[-1] / _BUCKETS))
        inputs = {name: np.ascontiguousarray(array[..., :length]) for name, array in batch.inputs.items()}
        return Batch(
            inputs, np.ascontiguousarray(batch.target[:, :length]) if self.cuts_target else batch.target
        )


def used_lengths(mask: Array) -> Array:
    """For each row, the position after its last real token."""
    ends: Array = ((mask != 0) * np.arange(1, mask.shape[-1] + 1)).max(axis=tuple(range(1, mask.ndim)))
    return ends
