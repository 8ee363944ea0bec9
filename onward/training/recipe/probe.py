"""Runs the body of a model on training rows, and fits a linear layer to the features that come out."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from onward.data import Samples, batches
from onward.frontend.inputs import call_traced, inputs_of, types_of
from onward.frontend.jit.compiled import Compiled
from onward.frontend.losses.base import Criterion, float_outputs
from onward.frontend.losses.binary import BCELoss
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.frontend.losses.regression import HuberLoss, L1Loss, MSELoss
from onward.frontend.nn.module import host_target
from onward.frontend.tensor import Tensor
from onward.frontend.trace import NeedsDataError, Trace
from onward.ir import Array
from onward.runtime import exclusively
from onward.training.evaluation import inference_batch_size
from onward.training.recipe.head import Head, find_head
from onward.training.recipe.ridge import Kind, LinearFit, fit_linear
from onward.training.step.stepper import Stepper

Pair = tuple[Any, Array | None]

_MIN_ROWS = 8
_MAX_ELEMENTS = 1 << 24  # of the features, and of the targets


class Probe(NamedTuple):
    head: Head
    features: Array
    targets: Array
    kind: Kind
    fit: LinearFit


def draw_batches(samples: Samples, rows: int) -> Iterator[Pair]:
    """Draws the same random rows whatever the seed."""
    drawn = samples.subset(np.random.default_rng(0).permutation(len(samples))[:rows])
    return ((batch.inputs, batch.target) for batch in batches(drawn, inference_batch_size(samples)))


class Prober:
    """Compiles the body once, for the first batch that it sees."""

    @exclusively
    def __init__(self, stepper: Stepper, example: Any) -> None:
        self._stepper, inputs = stepper, inputs_of(stepper.model, example)
        self._shapes = [array.shape for array in inputs.values()]
        with Trace().active() as trace:
            try:
                scores = float_outputs(call_traced(stepper.model, types_of(inputs), trace))[0]
                self._head = find_head(scores, trace)
            except NeedsDataError:
                self._head = None
            if self._head is None:
                return
            features = Tensor(self._head.features.astype(np.float32))
            self._body = Compiled(trace, features, stepper.state.names(), stepper.jit.choice)

    def probe(self, pairs: Iterable[Pair]) -> Probe | None:
        """Returns None if the model has no linear head, or if a regression cannot fit the loss's targets."""
        if self._head is None:
            return None
        features, targets, elements = [], [], 0
        for x, y in pairs:
            found = None if y is None else _dense_targets(self._stepper, y, self._head.outputs)
            if found is None:
                return None
            kind, dense, counted = found
            if (made := self._features(x)) is not None:
                features.append(made[counted])
                targets.append(dense)
                if (elements := elements + max(made.size, dense.size)) > _MAX_ELEMENTS:
                    break
        if sum(map(len, features)) < _MIN_ROWS or not all(np.isfinite(part).all() for part in features):
            return None
        x, y = np.concatenate(features), np.concatenate(targets)
        return Probe(self._head, x, y, kind, fit_linear(x, y, kind))

    @exclusively
    def _features(self, x: Any) -> Array | None:
        """Pads a short batch, and skips one of another shape, which is not worth a compilation."""
        arrays = list(inputs_of(self._stepper.model, x).values())
        rows, row_shapes = len(arrays[0]), [array.shape[1:] for array in arrays]
        if not 0 < rows <= self._shapes[0][0] or row_shapes != [shape[1:] for shape in self._shapes]:
            return None
        filled = [np.resize(array, shape) for array, shape in zip(arrays, self._shapes, strict=True)]
        features: Array = self._body(filled)
        return features[:rows]


def _dense_targets(stepper: Stepper, y: Array, outputs: int) -> tuple[Kind, Array, Array] | None:
    """Returns the kind of the targets, a vector for each row that is not ignored, and their mask."""
    loss, y = stepper.loss, host_target(stepper.model, y)
    y, every = y.reshape(len(y), -1), np.ones(len(y), bool)
    may_classify = isinstance(loss, CrossEntropyLoss) or not isinstance(loss, Criterion)
    if may_classify and y.dtype.kind in "iu" and y.shape[1] == 1 < outputs:
        counted = (y[:, 0] >= 0) & (y[:, 0] < outputs) & (y[:, 0] != getattr(loss, "ignore_index", -1))
        return "classes", (y[counted] == np.arange(outputs)).astype(np.float32), counted
    kinds: dict[Any, Kind] = {
        CrossEntropyLoss: "classes",
        BCELoss: "decisions",
        MSELoss | L1Loss | HuberLoss: "values",
    }
    kind = next((kind for family, kind in kinds.items() if isinstance(loss, family)), None)
    return (kind, y.astype(np.float32), every) if kind and y.shape[1] == outputs else None
