"""Holds rows out for validation, and finds the same rows again later."""

from dataclasses import replace

import numpy as np

from onward.data import DataInfo, Dataset
from onward.data.held_out import Split
from onward.errors import OnwardError, warn
from onward.ir import Array


def hold_out(data: Dataset, share: float, stored: DataInfo | None = None) -> Dataset:
    """Ignores the seed, so that runs can be compared. Rows that the model has not seen are taken first."""
    rows = len(data.train)
    count = round(share * rows) if 0 < share < 1 else 0
    if not 0 < count < rows:
        raise OnwardError(f"--val-split {share} must leave both parts some of the {rows:,} rows.")
    order = np.random.default_rng(0).permutation(rows)
    if (unseen := _unseen_rows(data, stored)) is not None:
        order = order[np.argsort(~unseen[order], kind="stable")]
        if (seen := count - unseen.sum()) > 0:
            warn(f"The model was trained on {seen:,} of the {count:,} held-out rows, so they score too well.")
    held = np.zeros(rows, bool)
    held[order[:count]] = True
    return replace(_split(data, held), info=replace(data.info, split=Split.of(data.train, held)))


def split_as_in_training(data: Dataset, stored: DataInfo | None) -> Dataset:
    """If the model was trained on a part of this data, the other rows are held out."""
    unseen = None if data.val else _unseen_rows(data, stored)
    return data if unseen is None else _split(data, unseen)


def _unseen_rows(data: Dataset, stored: DataInfo | None) -> Array | None:
    if not (stored and stored.split):
        return None
    unseen = stored.split.unseen(data.train)
    if unseen is None and stored.split.overlaps(data.train):
        warn(f"{data.name} holds most of the rows that the model was trained on, so its score is too good.")
    return unseen


def _split(data: Dataset, held: Array) -> Dataset:
    return replace(data, train=data.train.subset(~held), val=data.train.subset(held))
