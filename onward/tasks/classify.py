"""Classification: each row, or each token or pixel of it, belongs to one class."""

import re
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from onward.data import DataInfo, Dataset, Samples
from onward.data.request import Request
from onward.errors import DataError, warn
from onward.frontend.imported.files.metadata import stored_class_count
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.losses.binary import BCEWithLogitsLoss
from onward.frontend.losses.class_axis import likeliest_axis, possible_axes
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.frontend.losses.logits import last_activation
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import Value, op
from onward.ir.types import FLOAT32
from onward.tasks.answers import Predictor, Table, peek_rows
from onward.tasks.task import Clues, Task
from onward.training.preparation.needs import output_width
from onward.training.preparation.standalone import Splice

CROSS_ENTROPY, BINARY = "cross_entropy", "binary_cross_entropy"
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")


class Classify(Task):
    name, targets = "classify", "labels"
    needs = "one class label for each row, or the probabilities of the classes"
    losses = MappingProxyType({CROSS_ENTROPY: CrossEntropyLoss, BINARY: BCEWithLogitsLoss})

    def suits(self, clues: Clues) -> bool:
        classes = clues.info.classes if clues.info else None
        # One output can stand for two classes, but for more only under a loss of the user's own.
        return bool(classes and (classes <= 2 or clues.width != 1 or clues.loss))

    def accepts(self, data: Dataset, request: Request) -> bool:
        if data.info.classes:
            # The readers would make a class of each distinct measurement.
            is_measured = any(map(_FRACTION.fullmatch, data.info.class_names or ()))
            return not is_measured or bool(request.categorical or request.class_names)
        target = np.asarray(data.train.target).reshape(len(data.train), -1)
        # A single probability will do for binary cross-entropy, for which labels are read as values.
        is_binary = target.shape[1] == 1 and request.targets == "values"
        is_complete = is_binary or np.allclose(target.sum(axis=1), 1, atol=0.01)
        return bool(is_complete and 0 <= target.min() <= target.max() <= 1)

    def model_info(self, data: Dataset, loss: str | None) -> DataInfo:
        if loss == BINARY and data.info.classes == 2 and data.train.target is not None:
            return replace(data.info, classes=None, target_size=np.size(data.train.target[0]))
        return data.info

    def default_loss(self, width: int | None) -> str:
        return BINARY if width == 1 else CROSS_ENTROPY

    def check_model(self, model: Module, data: Dataset, loss: str) -> None:
        target, classes, width = data.train.target, data.info.classes, output_width(model)
        if not classes or target is None or not (loss == CROSS_ENTROPY or (loss == BINARY and classes > 2)):
            return
        has_own_labels = isinstance(model, ImportedModel) and analysis_of(model).labels
        if width and width < classes and not has_own_labels:
            raise DataError(
                f"{data.name} has labels up to {classes - 1}, but the model's end at {width - 1}. "
                f"Give it a new head with --classes {classes}."
            )
        if width and width > classes:
            advice = f"For a new head, give --classes {classes}."
            warn(f"The model has {width} classes and the data {classes}. {advice}")
        if len(target) > 1 and target.min() == target.max():
            warn(f"Every training row has the label {target.min()}.")

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        model, info = predictor.model, predictor.info
        names = (info and info.class_names) or getattr(model, "classes", None) or ()
        count = stored_class_count(analysis_of(model).original) if isinstance(model, ImportedModel) else None

        def label(index: np.integer) -> Any:
            return names[int(index)] if index < len(names) else int(index)

        first, rows = peek_rows(predictor.run(samples, partial(class_probabilities, classes=count)))
        if first.size == len(first):
            cells = ([label(row.argmax()), round(float(row.max()), 4)] for row in rows)
            return Table(["label", "probability"], cells)
        header = [f"label_{position}" for position in range(first[0].size)]
        return Table(header, (list(map(label, row.argmax(axis=0).ravel())) for row in rows))

    def decode(self, splice: Splice) -> None:
        probabilities = splice.probabilities(splice.rows(splice.scores), axis=1)
        splice.output("label", splice.labels(probabilities, axis=1), [])
        splice.output("probabilities", probabilities, [None])


def class_probabilities(scores: Tensor, classes: int | None) -> Value:
    """Computes them from the logits, as the loss does, with the classes on axis 1."""
    output = scores.value.astype(FLOAT32)
    last = last_activation(output, "Softmax", "LogSoftmax", "Sigmoid")
    logits = last.logits().astype(FLOAT32) if last else output
    rows = logits.shape[0]
    if logits.size == rows:  # a single logit stands for the second of two classes
        second = op.Sigmoid(logits).reshape((rows, 1))
        return op.Concat(1 - second, second, axis=1)
    if logits.size == rows * logits.shape[-1]:
        return op.Softmax(logits.reshape((rows, -1)), axis=1)
    # There is no target to find the class axis by, but a run has stored its number of classes.
    axes = possible_axes(scores.value) or [1]
    wide_enough = [axis for axis in axes if scores.shape[axis] >= (classes or 0)] or axes
    axis = likeliest_axis(scores, wide_enough, classes)
    return op.Softmax(logits, axis=axis).moveaxis(axis, 1)
