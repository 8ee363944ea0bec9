"""Segmentation: each pixel of an image belongs to one class."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from onward.data import DataInfo, Dataset, Samples
from onward.data.load import form_of, warn_unused
from onward.data.request import Request
from onward.data.schema import MaskCoding
from onward.errors import OnwardError
from onward.frontend.imported.files.saving import writing
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.surgery.dense_head import classes_per_pixel
from onward.frontend.imported.wrapper import Wrapper
from onward.frontend.losses.base import float_outputs
from onward.frontend.losses.class_axis import Scores
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.frontend.losses.dice import DiceCrossEntropyLoss
from onward.frontend.losses.logits import last_activation
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import Array, full, op
from onward.models.catalog import TrainingDefaults
from onward.tasks.answers import Predictor, Table
from onward.tasks.classify import CROSS_ENTROPY, class_probabilities
from onward.tasks.task import Clues, DataSource, Prediction, Task
from onward.training.display import plain_console
from onward.training.metrics import Metric
from onward.training.preparation.card import Card
from onward.training.preparation.folder import ModelFolder
from onward.training.preparation.standalone import Splice

_BATCH_SIZE = 8


class Segment(Task):
    name, targets, needs_a_file = "segment", "labels", True
    needs = "a folder of images beside a folder of masks"
    losses = MappingProxyType({"cross_entropy_dice": DiceCrossEntropyLoss, CROSS_ENTROPY: CrossEntropyLoss})

    def suits(self, clues: Clues) -> bool:
        if clues.source is None or form_of(clues.source.name) != "images" or not clues.source.path.is_dir():
            return bool(clues.known_info and clues.known_info.masks)
        from onward.data.readers.masks import mask_folders

        return bool(mask_folders(clues.source.path))

    def read(self, source: DataSource) -> Dataset:
        from onward.data.readers.masks import load_masks

        warn_unused(source.name, "images", data := load_masks(source.path, source.request), source.request)
        return data

    def accepts(self, data: Dataset, request: Request) -> bool:
        return True

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        count, own = data.info.classes or 2, classes_per_pixel(analysis_of(model))
        if classes or not own or max(own, 2) != count:
            model.new_head(classes or count, per="pixel", logits=True)

    def wrap(self, model: Module, card: Card) -> Module:
        return _PixelLogits(model)

    def recipes(self, builtin: str | None, info: DataInfo, *, fine_tunes: bool) -> list[TrainingDefaults]:
        recipes = super().recipes(builtin, info, fine_tunes=fine_tunes)
        from_scratch = [] if fine_tunes else [TrainingDefaults("adamw", 1e-3, weight_decay=0.01)]
        return [replace(recipe, batch_size=_BATCH_SIZE) for recipe in (*from_scratch, *recipes)]

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        return ["miou"]

    def predict(self, asked: Prediction) -> bool:
        """Writes a mask for each image, at the image's own size."""
        from onward.data.readers.folders import load_images
        from onward.data.readers.images import shape_of
        from onward.data.readers.masks import mask_file, mask_folders

        root, out = asked.source.path, asked.out
        if form_of(asked.source.name) != "images" or (out and out.suffix.lower() in (*self.suffixes, ".npy")):
            return False
        root = folders[-1][0] if root.is_dir() and (folders := mask_folders(root)) else root
        data = load_images(root, asked.source.request)
        files = list(map(Path, data.files or ()))
        out = out or Path(f"{asked.source.path.resolve().stem}-masks")
        paths = _mask_paths(files, root, out)
        predictor, rows = replace(asked, card=replace(asked.card, info=data.info)).predictor(self, data.train)
        for file, path, scores in zip(files, paths, _probabilities(predictor, rows), strict=True):
            coding = data.info.masks or MaskCoding(tuple(n * 0x010101 for n in range(len(scores))))
            with writing(path) as written:
                written.write(mask_file(_classes(scores[: len(coding.colours)], shape_of(file)[1:]), coding))
        plain_console().print(f"Wrote {len(files):,} masks to {out}.")
        return True

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        """The share of the pixels that each class has."""
        info = predictor.info
        names = (info and info.class_names) or range((info and info.classes) or 2)
        counts = (
            np.bincount(p.argmax(0).ravel(), minlength=len(p)) for p in _probabilities(predictor, samples)
        )
        shares = ((count / count.sum()).round(4).tolist()[: len(names)] for count in counts)
        return Table([f"share_of_{name}" for name in names], shares)

    def decode(self, splice: Splice) -> None:
        scores = (
            splice.scores
            if splice.shape[-1] > splice.shape[1]
            else splice.op("Transpose", splice.scores, perm=[0, 3, 1, 2])
        )
        probabilities = splice.at_image_size(splice.probabilities(scores, axis=1))
        splice.output("label", splice.op("ArgMax", probabilities, axis=1, keepdims=0), ["H", "W"])
        splice.output("probabilities", probabilities, [None, "H", "W"])


class _PixelLogits(Wrapper):
    """Two or more logits for each pixel of the input, as [batch, classes, height, width]."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        image, y = next(iter((*args, *kwargs.values()))), float_outputs(self.model(*args, **kwargs))[0]
        last = last_activation(y, "Softmax", "LogSoftmax", "Sigmoid")
        y = last.logits() if last else y
        is_last = image.shape[-1] <= 4 < image.shape[1]
        y = y.unsqueeze(1) if y.ndim == 3 else y.moveaxis(-1, 1) if is_last else y
        if y.ndim != 4:
            raise OnwardError(f"The model gives {list(y.shape)}, which is no score for each pixel.")
        y = op.Concat(full(y.type, 0), y, axis=1) if y.shape[1] == 1 else y
        size = tuple(image.shape[1:3] if is_last else image.shape[2:])
        y = y if y.shape[2:] == size else op.Resize(y, None, None, [*y.shape[:2], *size], mode="linear")
        return Scores(y, 1)


def _probabilities(predictor: Predictor, rows: Samples) -> Iterator[Array]:
    for batch in predictor.run(rows, partial(class_probabilities, classes=None)):
        yield from batch


def _classes(probabilities: Array, size: tuple[int, int]) -> Array:
    """One class at a time, since a photo may be large."""
    from PIL import Image

    best, classes = np.zeros(size, np.float32), np.zeros(size, np.int32)
    for number, plane in enumerate(probabilities):
        resized = np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR))
        classes[resized > best] = number
        np.maximum(best, resized, out=best)
    return classes


def _mask_paths(files: list[Path], root: Path, out: Path) -> list[Path]:
    """Refuses to replace anything, as a folder of masks may hold the user's own."""
    names = [file.relative_to(root) if root.is_dir() else Path(file.name) for file in files]
    is_unique = len({name.with_suffix("") for name in names}) == len(names)
    paths = [out / (name.with_suffix(".png") if is_unique else f"{name}.png") for name in names]
    paths = [out] if len(files) == 1 and out.suffix.lower() == ".png" else paths
    if taken := next(filter(os.path.lexists, paths), None):
        raise OnwardError(f"{taken} exists already. Remove it, or choose another folder with --out.")
    return paths
