"""The loss for sentence embeddings, for which the other rows of a batch are the wrong answers."""

from typing import Any

import numpy as np

from onward.frontend.losses.base import Criterion, Predictions, Tally, float_outputs, tally
from onward.ir import Value, constant, op

_SCALE = 20  # cosines span too little for a softmax
_FAR = -1e4


class InBatchNegativesLoss(Criterion):
    """The output is [rows, texts, width] of unit vectors: a query, its answer, and perhaps wrong answers.

    The target numbers the texts, alike where they are equal, since a repeated answer is not a wrong one.
    """

    def _tally(self, output: Any, target: Value) -> Tally:
        _, logits, own = self._predictions(output, target)[0]
        return tally(-op.GatherElements(op.LogSoftmax(logits, axis=1), own.unsqueeze(1), axis=1))

    def _predictions(self, output: Any, target: Value) -> list[Predictions]:
        vectors, (rows, texts) = float_outputs(output)[0], target.shape
        answers = vectors.slice(1, 1, texts).moveaxis(1, 0).reshape([-1, vectors.shape[-1]])
        ids, own = target.slice(1, 1, texts).mT.reshape([1, -1]), np.arange(rows)
        queries = target.slice(1, 0, 1)
        asked = op.Concat(queries.mT, constant(np.full((1, ids.size - rows), -1)), axis=1)
        is_right = ids.equal(target.slice(1, 1, 2)) | asked.equal(queries)
        is_other = constant(own[:, None] != np.arange(ids.size))
        logits = op.Where(is_right & is_other, _FAR, vectors.take(0, 1) @ answers.mT * _SCALE)
        return [Predictions("classes", logits, constant(own))]
