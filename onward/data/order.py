"""The order of an epoch, and each rank's share of it."""

from collections.abc import Iterator

import numpy as np

from onward.data.augment import epoch_entropy
from onward.data.prefetch import overlapped
from onward.data.samples import Batch, Samples
from onward.errors import DataError


def batches(
    samples: Samples,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
) -> Iterator[Batch]:
    """One rank's batches of one epoch, the short last one included.

    ``shuffle`` permutes and augments, for training. Put end to end, the ranks' batches are the batch of
    ``batch_size * world_size`` that one process sees, so a rank's last batch may have no rows. ``start``
    skips that many samples of the epoch, counted over all ranks.
    """
    rows, stride = len(samples), _global_batch_size(batch_size, world_size)
    if not 0 <= rank < world_size:
        raise DataError(f"There is no rank {rank} among {world_size}. Ranks count from 0.")
    if not 0 <= start <= rows:
        raise DataError(f"Cannot start at sample {start} of an epoch of {rows}. Give 0 to {rows}.")
    if epoch < 0:
        raise DataError(f"The epoch must be 0 or more, not {epoch}.")
    # A child stream keeps the order independent of the augmentation.
    generator = np.random.default_rng(epoch_entropy(seed, epoch).spawn(1)[0])
    order = generator.permutation(rows) if shuffle else np.arange(rows)
    shares = (order[first : first + stride] for first in range(start, rows, stride))
    mine = slice(rank * batch_size, (rank + 1) * batch_size)
    drawn = seed if shuffle else None
    return overlapped(samples.take(share[mine], seed=drawn, epoch=epoch) for share in shares)


def count_batches(rows: int, batch_size: int, world_size: int = 1) -> int:
    """How many batches each rank gets from ``rows`` samples."""
    return -(-rows // _global_batch_size(batch_size, world_size))


def _global_batch_size(batch_size: int, world_size: int) -> int:
    if batch_size < 1:
        raise DataError(f"The batch size must be at least 1, not {batch_size}.")
    if world_size < 1:
        raise DataError(f"The number of ranks must be at least 1, not {world_size}.")
    return batch_size * world_size
