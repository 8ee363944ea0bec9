"""Makes the batches of an epoch: their order, each rank's shard, and prefetching."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from onward.data.augment import epoch_entropy
from onward.data.samples import Batch, Samples
from onward.errors import DataError

_Item = TypeVar("_Item")

# Passing a batch between threads costs more than it saves if the batch loads faster than this.
SLOW_SECONDS = 0.002
_SLOW_IN_A_ROW = 3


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
    accumulate: int = 1,
) -> Iterator[Batch]:
    """One rank's batches of one epoch, the short last one included.

    ``shuffle`` permutes and augments, for training. Put end to end, the ranks' batches are the batch of
    ``batch_size * world_size`` that one process sees, so a rank's last batch may have no rows. ``start``
    skips that many samples of the epoch, counted over all ranks. Texts may be grouped by length for an
    update, which is ``accumulate`` batches.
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
    order = (
        samples.arranged(generator.permutation(rows), stride * accumulate, generator)
        if shuffle
        else np.arange(rows)
    )
    shares = (order[first : first + stride] for first in range(start, rows, stride))
    mine = slice(rank * batch_size, (rank + 1) * batch_size)
    drawn = seed if shuffle else None
    return _prefetched(samples.take(share[mine], seed=drawn, epoch=epoch) for share in shares)


def count_batches(rows: int, batch_size: int, world_size: int = 1) -> int:
    """How many batches each rank gets from ``rows`` samples."""
    return -(-rows // _global_batch_size(batch_size, world_size))


def shuffled(items: Sequence[_Item]) -> list[_Item]:
    """Shuffles the same way every time, so that the first rows of data sorted by class hold every class."""
    return [items[index] for index in np.random.RandomState(0).permutation(len(items))]


def _prefetched(items: Iterator[Batch]) -> Iterator[Batch]:
    """Yields the same batches. Once they prove slow to load, a thread loads one ahead."""
    slow = 0
    while slow < _SLOW_IN_A_ROW:
        start = time.perf_counter()
        if (item := next(items, None)) is None:
            return
        slow = slow + 1 if time.perf_counter() - start >= SLOW_SECONDS else 0
        yield item
    with ThreadPoolExecutor(1, "onward-loader") as loader:
        coming = loader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = loader.submit(next, items, None)
            yield item


def _global_batch_size(batch_size: int, world_size: int) -> int:
    if batch_size < 1:
        raise DataError(f"The batch size must be at least 1, not {batch_size}.")
    if world_size < 1:
        raise DataError(f"The number of ranks must be at least 1, not {world_size}.")
    return batch_size * world_size
