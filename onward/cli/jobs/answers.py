"""A model's answers for rows of data: classes with their probabilities, or its plain output."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from onward.backends import find_device
from onward.backends.choice import BackendChoice
from onward.data import Samples, batches
from onward.errors import ShapeError
from onward.frontend.imported.files.metadata import stored_class_count
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.inference import jit_for
from onward.frontend.inputs import InputTypes, call_traced, inputs_of, types_of
from onward.frontend.losses.base import float_tensors
from onward.frontend.losses.class_axis import likeliest_axis, possible_axes
from onward.frontend.losses.logits import last_activation
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Array, Value, op
from onward.ir.types import FLOAT32
from onward.runtime import count_threads

# One of several classes, a yes or no for each element, or plain numbers.
Answer = Literal["classes", "decisions", "values"]


class Table(NamedTuple):
    header: list[str]
    rows: Iterator[list[Any]]


class Echo(NamedTuple):
    """A last column that says what each row was made from."""

    name: str
    cells: Sequence[str]


def run_model(
    model: Module,
    samples: Samples,
    batch_size: int,
    answer: Answer,
    *,
    device: str,
    threads: int | None,
    target: str | None,
) -> Iterator[Array]:
    """The output that a loss reads, batch by batch. Decisions, and classes on axis 1, are probabilities."""
    jit = jit_for(model, BackendChoice(target, find_device(device), count_threads(threads)))
    classes = stored_class_count(analysis_of(model).original) if isinstance(model, ImportedModel) else None

    def traced(types: InputTypes, trace: Trace) -> Tensor:
        scores = float_tensors(call_traced(model, types, trace))[0]
        return Tensor(
            scores.value.astype(FLOAT32) if answer == "values" else _probabilities(scores, answer, classes)
        )

    for batch in batches(samples, batch_size):
        inputs = inputs_of(model, batch.inputs)
        types = types_of(inputs)
        output = jit(tuple(types.items()), partial(traced, types), list(inputs.values()))
        if output.shape[:1] != (len(batch),):
            raise ShapeError(
                f"The model gives {list(output.shape)} for {len(batch)} rows, not an answer a row."
            )
        yield output


def _probabilities(scores: Tensor, answer: Answer, classes: int | None) -> Value:
    """From the logits, as the loss reads them. One logit stands for the second of two classes."""
    output = scores.value.astype(FLOAT32)
    last = last_activation(output, "Softmax", "LogSoftmax", "Sigmoid")
    logits = last.logits().astype(FLOAT32) if last else output
    if logits.size == logits.shape[0]:
        second = op.Sigmoid(logits).reshape((logits.size, 1))
        return op.Concat(1 - second, second, axis=1)
    if answer == "decisions" and not (last and last.activation.op != "Sigmoid"):
        return op.Sigmoid(logits)
    if logits.size == logits.shape[0] * logits.shape[-1]:
        return op.Softmax(logits.reshape((logits.shape[0], -1)), axis=1)
    axis = _class_axis(scores, classes)
    probabilities = op.Softmax(logits, axis=axis)
    return probabilities.moveaxis(axis, 1) if answer == "classes" else probabilities


def _class_axis(scores: Tensor, classes: int | None) -> int:
    """There is no target to go by, but a run has stored how many classes its data had."""
    axes = possible_axes(scores.value) or [1]
    wide_enough = [axis for axis in axes if scores.shape[axis] >= (classes or 0)] or axes
    return likeliest_axis(scores, wide_enough, classes)


def as_table(
    outputs: Iterator[Array],
    answer: Answer,
    labels: Sequence[Any] | None,
    echo: Echo | None,
    names: Sequence[str],
) -> Table:
    """`names` are those of the values, if they have any."""
    first = next(outputs)
    rows = (row for output in chain([first], outputs) for row in output)
    if answer == "classes" and first[0].size == first.shape[1]:
        header, cells = ["label", "probability"], (_best_class(row.ravel(), labels) for row in rows)
    elif answer == "classes":
        header = [f"label_{i}" for i in range(first[0, 0].size)]
        cells = ([_label(i, labels) for i in row.argmax(axis=0).ravel()] for row in rows)
    else:
        header = ["output"] if first[0].size == 1 else [f"output_{i}" for i in range(first[0].size)]
        if len(names) == len(header) and not {"row", echo and echo.name}.intersection(names):
            header = list(names)
        cells = (list(map(_shortest, row.ravel())) for row in rows)
    if echo is None:
        return Table(["row", *header], ([number, *row] for number, row in enumerate(cells)))
    numbered = enumerate(zip(cells, echo.cells, strict=True))
    return Table(["row", *header, echo.name], ([number, *row, text] for number, (row, text) in numbered))


def _best_class(probabilities: Array, labels: Sequence[Any] | None) -> list[Any]:
    best = probabilities.argmax()
    return [_label(best, labels), round(float(probabilities[best]), 4)]


def _label(index: np.integer, labels: Sequence[Any] | None) -> Any:
    return labels[int(index)] if labels and index < len(labels) else int(index)


def _shortest(number: np.floating) -> float:
    """The float with the fewest digits that reads back as this float32."""
    return float(str(number))
