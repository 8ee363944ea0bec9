"""Small stand-ins for the data sets, files and variables that the manual's examples take for granted."""

import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet

import onward
from onward import nn, optim
from onward.data import Dataset, Samples, Vocabulary
from onward.data.builtin.digits import load_digits
from onward.data.dataset import describe_images, describe_text
from tests.cli.language import tiny
from tests.cli.tasks import material

ROWS = 20
TEXTS = ["a fine film", "a dull film"] * (ROWS // 2)
_IMAGE_SHAPES = {"mnist": (1, 28, 28), "fashion-mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
_COLUMN_FLAGS = ("--label", "--text", "--drop", "--categorical")


def _numbers(*shape):
    return np.random.default_rng(0).random((ROWS, *shape), np.float32)


def _labels(classes):
    return np.arange(ROWS) % classes


def built_in(name, request):
    """Takes the place of `load_builtin`, so that nothing is downloaded."""
    if name == "digits":
        digits = load_digits()
        return replace(digits, train=digits.train.head(ROWS), val=digits.val.head(ROWS))
    if name == "imdb":
        encoder = request.encoder or Vocabulary.build(TEXTS, length=8)
        rows = Samples(encoder.encode(TEXTS), _labels(2))
        return Dataset(name, rows, rows, describe_text(encoder, 2, ("negative", "positive")))
    rows = Samples(_numbers(*_IMAGE_SHAPES.get(name, (3, 32, 32))), _labels(10))
    return Dataset(name, rows, rows, describe_images(rows, 10))


class Dense(nn.Module):
    def __init__(self):
        self.fc = nn.Linear(784, 10)

    def forward(self, x):
        return {"y": self.fc(x)}


def _convolutional(channels):
    layers = {"conv1": nn.Conv2d(channels, 4, 4, 4), "layer1": nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())}
    return nn.Sequential(
        layers | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(4, 10)}
    )


def _model(path, columns):
    """model.onnx is flat. The others take images, grey ones if their name says MNIST."""
    shape = (784,) if path.stem == "model" else _IMAGE_SHAPES["mnist" if "mnist" in path.stem else "cifar10"]
    onward.export(Dense() if len(shape) == 1 else _convolutional(shape[0]), path, example=_numbers(*shape))


def _table(path, columns):
    kinds = {"--label": ["yes", "no"] * (ROWS // 2), "--text": TEXTS}
    table = {name: kinds.get(flag, _labels(3).tolist()) for name, flag in columns.items()}
    if "--text" not in columns.values():
        table |= {"width": _numbers().tolist(), "height": _numbers(2)[:, 1].tolist()}
    rows = pa.table(table).to_pylist()
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(table), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, table, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)


def _image(path, columns):
    Image.fromarray((_numbers(28, 28)[0] * 255).astype(np.uint8)).save(path)


def _images(path, columns):
    for label in ("cat", "dog"):
        (path / label).mkdir(parents=True)
        for number in range(5):
            _image(path / label / f"{number}.png", columns)


_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".jsonl", ".parquet"), _table),
    **dict.fromkeys((".jpg", ".png"), _image),
    ".onnx": _model,
    ".npz": lambda path, _: np.savez(path, x=_numbers(1, 28, 28), y=_labels(10)),
    ".npy": lambda path, _: np.save(path, _numbers(1, 28, 28)),
    ".safetensors": lambda path, _: onward.save_weights(Dense(), path),
    ".txt": lambda path, _: path.write_text("\n".join(TEXTS)),
}


def _listed_photos(path):
    cells = itertools.cycle(["cat", "dog", "cat;dog"])
    Path(path).write_text(
        "image,labels\n" + "".join(f"{p},{next(cells)}\n" for p in material.write_photos("listed"))
    )


_BY_NAME = {
    "pets/": material.write_scenes,
    "photos.csv": _listed_photos,
    "all-MiniLM-L6-v2/": material.write_encoder,
    "entities.jsonl": lambda path: material.write_lines(
        path, [{"words": ["anna", "saw"], "tags": ["B-PER", "O"]}]
    ),
    "questions.csv": lambda path: Path(path).write_text(
        "q,a\n" + "".join(f"w{n},w{n + 1}\n" for n in range(20))
    ),
    "smollm2-int4/": lambda path: tiny.write_llama(path, "int4"),
    "chats.jsonl": tiny.write_chats,
}


class Files:
    """Makes what a page reads without having written it. A table has the columns that were named last."""

    def __init__(self):
        self._columns = {}

    def name_columns(self, options):
        """`options` holds pairs of a flag and its value."""
        named = {name: flag for flag, value in options if flag in _COLUMN_FLAGS for name in value.split(",")}
        if "--label" in named.values():
            self._columns = named

    def provide(self, word):
        path = Path(word)
        if word in _BY_NAME and not path.exists():
            _BY_NAME[word](word)
        make = _images if word.endswith("/") else _BY_SUFFIX.get(path.suffix)
        if make and not path.exists() and path.resolve().is_relative_to(Path.cwd()):
            path.parent.mkdir(parents=True, exist_ok=True)
            make(path, self._columns)


def variables():
    """What a block may use without defining it."""
    data = {"x": _numbers(784), "y": _labels(10), "images": _numbers(3, 32, 32), "labels": _labels(10)}
    modules = {"np": np, "onward": onward, "nn": nn, "optim": optim, "torch": torch}
    return {**data, **modules, "model": Dense(), "net": torch.nn.Linear(784, 10)}
