"""Cross-entropy with the Dice loss, the usual pair for segmentation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.frontend.losses.base import Tally
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.ir import Value, constant, op


@dataclass(frozen=True, eq=False)
class DiceCrossEntropyLoss(CrossEntropyLoss):
    """Dice is taken for each image, over the classes in it, so that any split into batches adds up."""

    def _tally(self, output: Any, target: Value) -> Tally:
        total, count = super()._tally(output, target)
        logits, labels, _ = self._by_row(output, target)[0]
        shape, kept = (target.shape[0], -1, logits.shape[1]), self._kept(labels)
        wanted = labels.equal(constant(np.arange(shape[2]))).astype(logits.dtype).masked(kept).reshape(shape)
        found = op.Softmax(logits, axis=1).masked(kept).reshape(shape)
        sizes = wanted.sum(1)
        dice = 2 * (found * wanted).sum(1) / op.Max(found.sum(1) + sizes, 1)
        mean = dice.sum(1) / op.Max(op.Min(sizes, 1).sum(1), 1)
        weights = self._weights(logits)
        return total + ((1 - mean) * (sizes if weights is None else sizes * weights).sum(1)).sum(), count
