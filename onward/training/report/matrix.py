"""The figures behind the confusion matrix: a table for a few classes, and a heat map with lists for many."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from onward.ir import Array

_MOST_IN_A_TABLE = 20
_MOST_BLOCKS = 100
_SHADES = 8
_LISTED = 10


class Matrix:
    def __init__(self, cells: Array, names: Sequence[str], epoch: int) -> None:
        """`cells` has rows of true class, predicted class and count. Unused classes show only if few."""
        self.epoch, self.total = epoch, cells[:, 2].sum()
        self.classes = np.union1d(
            cells[:, :2], np.arange(len(names) if len(names) <= _MOST_IN_A_TABLE else 0)
        )
        self.labels = [names[number] if number < len(names) else str(number) for number in self.classes]
        self.is_table = len(self.classes) <= _MOST_IN_A_TABLE
        self._true, self._predicted = np.searchsorted(self.classes, cells[:, :2].T)
        self._cell_counts = cells[:, 2]
        # The number of classes that one square of the heat map pools.
        self.block = math.ceil(len(self.classes) / _MOST_BLOCKS)
        self.counts = np.zeros([math.ceil(len(self.classes) / self.block)] * 2, np.int64)
        np.add.at(self.counts, (self._true // self.block, self._predicted // self.block), self._cell_counts)
        # Without the square root, the mistakes of a good model would be too faint to see.
        shares = self.counts / np.maximum(self.counts.sum(axis=1, keepdims=True), 1)
        self._shades = np.ceil(np.sqrt(shares) * _SHADES).astype(np.int64)

    def style(self, row: int, column: int) -> str:
        """The CSS classes of a cell."""
        return f"{'hit' if row == column else 'miss'} s{self._shades[row, column]}"

    def squares(self) -> dict[str, str]:
        """One SVG path for each style, which keeps the page small."""
        paths: dict[str, str] = defaultdict(str)
        for row, column in np.argwhere(self._shades).tolist():
            paths[self.style(row, column)] += f"M{column} {row}h1v1h-1z"
        return paths

    def mistakes(self) -> list[tuple[str, str, int]]:
        """The true label, the predicted label and the count of the most frequent mistakes."""
        wrong, counts = np.flatnonzero(self._true != self._predicted), self._cell_counts
        worst = wrong[np.argsort(-counts[wrong], kind="stable")[:_LISTED]]
        return [(self.labels[self._true[i]], self.labels[self._predicted[i]], counts[i]) for i in worst]

    def hardest(self) -> list[tuple[str, float, float]]:
        """The label, the total and the correct count of the classes with the lowest recall."""
        totals = np.bincount(self._true, self._cell_counts)
        correct = np.bincount(self._true, self._cell_counts * (self._true == self._predicted))
        present = np.flatnonzero(totals)
        worst = present[np.lexsort((-totals[present], correct[present] / totals[present]))[:_LISTED]]
        return [(self.labels[i], totals[i], correct[i]) for i in worst]
