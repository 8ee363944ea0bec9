"""The held-out rows that the model gets most wrong, and masks over their images."""

import base64
import heapq
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onward.data import DataInfo, Samples, batches
from onward.data.schema import Column
from onward.data.tokenizer import IDS
from onward.errors import OnwardError
from onward.ir import Array
from onward.training.evaluation import inference_batch_size
from onward.training.metrics.observer import Observer
from onward.training.step.batch import HostBatch
from onward.training.step.stepper import Stepper

_MOST_SEARCHED, _SHOWN = 1024, 12
_SIDE, _LONGEST_TEXT, _MOST_COLUMNS = 128, 400, 8
_TINTS = np.array(
    [(230, 25, 75), (60, 180, 75), (0, 130, 200), (255, 225, 25), (145, 30, 180), (70, 240, 240)]
)


@dataclass(frozen=True)
class Example:
    row: int  # among the held-out ones
    pictures: Sequence[str] = ()  # data URIs
    text: str = ""
    wanted: str = ""
    found: str = ""


@dataclass(frozen=True)
class _Mistake:
    loss: float
    row: int
    kind: str
    scores: Array  # [positions, columns]
    target: Array
    batch: range


def worst_examples(stepper: Stepper, samples: Samples, info: DataInfo | None) -> list[Example]:
    """Empty if the loss does not say what a mistake is. It runs on this rank alone."""
    if info is None or not isinstance(samples.target, np.ndarray):
        return []
    with suppress(OnwardError):
        worst = heapq.nlargest(
            _SHOWN, _mistakes(stepper, samples.padded(), bool(info.masks)), key=lambda each: each.loss
        )
        return [_example(mistake, samples.unconverted(), info) for mistake in worst]
    return []


def _mistakes(stepper: Stepper, samples: Samples, shows_all: bool) -> Iterator[_Mistake]:
    observer = Observer(frozenset(("classes", "labels", "values")), keeps_output=False, is_one_hot=False)
    size = inference_batch_size(samples, stepper.world.world_size)
    for number, batch in enumerate(islice(batches(samples, size), -(-_MOST_SEARCHED // size))):
        readings = stepper.observe(HostBatch.of(stepper.model, batch.inputs, batch.target), observer)[1].rows
        if len(readings) != 1 or len(readings[0][2]) % len(batch):
            return
        (_, kind, scores, target), rows = readings[0], range(number * size, number * size + len(batch))
        for row, own, wanted in zip(
            rows, np.split(scores, len(rows)), np.split(target, len(rows)), strict=True
        ):
            if (loss := _wrongness(kind, own, wanted)) > 0 or shows_all:
                yield _Mistake(loss, row, kind, own.copy(), wanted.copy(), rows)


def _wrongness(kind: str, scores: Array, target: Array) -> float:
    """Zero if every decision is right."""
    if kind == "values":
        return float(np.abs(scores - target).mean())
    if kind == "labels":
        return float(np.maximum(np.where(target > 0.5, -scores, scores), 0)[target >= 0].sum())
    own = np.take_along_axis(scores, np.maximum(target, 0)[:, None], 1)[:, 0]
    return float((scores.max(1) - own)[target >= 0].sum())


def _example(mistake: _Mistake, samples: Samples, info: DataInfo) -> Example:
    batch, scores, target = samples.take([mistake.row]), mistake.scores, mistake.target
    x = batch.inputs.get(IDS, next(iter(batch.inputs.values())))[0]
    if info.masks:
        chosen = scores.argmax(1)
        pictures = [_picture(x, mask.reshape(batch.target.shape[1:])) for mask in (target, chosen)]
        return Example(
            mistake.row, pictures, f"{np.mean((chosen != target)[target >= 0]):.1%} of the pixels are wrong."
        )
    if info.tokenizer and x.ndim == 2:  # a query with its answers
        which, row = divmod(int(scores.argmax()), len(mistake.batch))
        nearest = samples.take([mistake.batch[row]]).inputs[IDS][0, 1 + which]
        return Example(mistake.row, (), *(_text(ids, info) for ids in (x[0], x[1], nearest)))
    if len(scores) > 1:
        if not (mistake.kind == "classes" and info.tokenizer and len(scores) == len(x)):
            return Example(mistake.row)
        wrong = np.flatnonzero((scores.argmax(1) != target) & (target >= 0))
        tags = (
            ", ".join(f"{_text(x[[n]], info)}: {_name(own[n], info)}" for n in wrong)
            for own in (target, scores.argmax(1))
        )
        return Example(mistake.row, (), _text(x, info), *tags)
    pictures = [_picture(x)] if info.kind == "image" else []
    return Example(mistake.row, pictures, _text(x, info), *_answers(mistake.kind, scores[0], target[0], info))


def _answers(kind: str, scores: Array, target: Array, info: DataInfo) -> tuple[str, str]:
    labels = info.table.labels if info.table else ()
    if kind == "labels" and len(scores) == 1:
        kind, scores, target = "classes", np.array([0, scores[0]]), np.array(int(target[0] > 0.5))
    if kind == "classes":
        sure = 1 / np.exp(scores - scores.max()).sum()
        return _name(target, info), f"{_name(scores.argmax(), info)} ({sure:.0%})"
    if kind == "labels":
        names = np.array([c.name for c in labels] if len(labels) == len(scores) else range(len(scores)), str)
        return ", ".join(names[target > 0.5]) or "none", ", ".join(names[scores > 0]) or "none"
    mean, std = np.array([(c.mean, c.std) for c in labels] if len(labels) == len(scores) else [(0, 1)]).T
    wanted, found = (
        ", ".join(f"{v:.6g}" for v in (y * std + mean)[:_MOST_COLUMNS]) for y in (target, scores)
    )
    return wanted, found


def _name(number: Array | np.integer, info: DataInfo) -> str:
    names = info.class_names or ()
    return names[int(number)] if number < len(names) else str(number)


def _text(x: Array, info: DataInfo) -> str:
    if info.tokenizer:
        return info.tokenizer.decode(x.tolist())[:_LONGEST_TEXT]
    if info.vocabulary:
        return info.vocabulary.decode(x.tolist())[:_LONGEST_TEXT]
    if not (info.table and info.kind == "array") or info.table.columns[0].input:
        return ""
    parts = np.split(x, np.cumsum([column.width for column in info.table.columns]))
    return ", ".join(map(_cell, info.table.columns[:_MOST_COLUMNS], parts))


def _cell(column: Column, x: Array) -> str:
    if column.categories:
        return f"{column.name} {column.categories[x.argmax()] if x.any() else '?'}"
    return f"{column.name} {x[0] * column.std + column.mean:.6g}"


def _picture(x: Array, mask: Array | None = None) -> str:
    from PIL import Image, ImageOps

    low, high = min(x.min(), 0), max(x.max(), 1)
    pixels = ((x[:3] if len(x) > 2 else x[[0, 0, 0]]).transpose(1, 2, 0) - low) * (255 / (high - low))
    if mask is not None and mask.shape == pixels.shape[:2]:
        pixels = np.where(mask[..., None] > 0, (pixels + _TINTS[(mask - 1) % len(_TINTS)]) / 2, pixels)
    ImageOps.contain(Image.fromarray(pixels.astype(np.uint8)), (_SIDE, _SIDE)).save(
        content := io.BytesIO(), "JPEG"
    )
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
