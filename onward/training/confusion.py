"""Counts the confusion matrix from the predicted classes that evaluation returns anyway."""

from collections.abc import Callable

import numpy as np

from onward.ir import Array
from onward.runtime import World
from onward.training.score import FIELDS, Score
from onward.training.step.lazy_result import score_of

_MOST_PENDING = 1 << 20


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
