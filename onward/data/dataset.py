"""A data set, and the facts about it that are stored with a model."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

import numpy as np

from onward.data.held_out import Split
from onward.data.readers.limits import MAX_ROW_BYTES
from onward.data.samples import Samples
from onward.data.schema import MaskCoding, Schema
from onward.data.tokenizer import Encoder, Tokenizer
from onward.data.vocabulary import Vocabulary
from onward.errors import DataError

Kind = Literal["image", "text", "array"]

_FORMAT_VERSION = 1
_STATISTICS_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class DataInfo:
    """Describes the data, so that a model can be sized for it and new data prepared in the same way.

    ``shape`` is that of one row of the first input. ``classes`` is None for regression. ``mean`` and ``std``
    are per channel, for images as batches hold them. ``table`` says how columns become inputs.
    With ``multi_label``, each of a row's ``target_size`` values is a yes or a no. ``split`` says which
    rows `--val-split` held out, and ``masks`` which pixels of a mask file stand for which class.
    """

    kind: Kind
    shape: tuple[int, ...]
    classes: int | None = None
    class_names: tuple[str, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    vocabulary: Vocabulary | None = None
    target_size: int = 1  # of one row, for regression
    table: Schema | None = None
    tokenizer: Tokenizer | None = None
    multi_label: bool = False
    split: Split | None = field(default=None, repr=False)
    masks: MaskCoding | None = field(default=None, repr=False)
    is_chat: bool = False  # whether a language model's rows went through its chat template

    def to_json(self) -> str:
        fields = {"version": _FORMAT_VERSION, **asdict(self)}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "DataInfo":
        try:
            fields = json.loads(text)
            if fields["version"] != _FORMAT_VERSION:
                raise DataError(
                    f"The stored description of the data has format {fields['version']!r}, and this Onward "
                    f"reads format {_FORMAT_VERSION}. Upgrade Onward."
                )
            if fields["kind"] not in get_args(Kind):
                raise ValueError(f"unknown kind {fields['kind']!r}")
            classes, names, mean, std, stored = (
                fields[key] for key in ("classes", "class_names", "mean", "std", "vocabulary")
            )
            table, tokenizer = fields.get("table"), fields.get("tokenizer")
            info = cls(
                fields["kind"],
                tuple(map(int, fields["shape"])),
                None if classes is None else int(classes),
                None if names is None else tuple(map(str, names)),
                None if mean is None else tuple(map(float, mean)),
                None if std is None else tuple(map(float, std)),
                Vocabulary(tuple(map(str, stored["words"])), int(stored["length"])) if stored else None,
                int(fields.get("target_size", 1)),
                Schema.from_fields(table) if table else None,
                Tokenizer(str(tokenizer["definition"]), int(tokenizer["length"])) if tokenizer else None,
                bool(fields.get("multi_label")),
                Split.from_fields(fields["split"]) if fields.get("split") else None,
                MaskCoding.from_fields(fields["masks"]) if fields.get("masks") else None,
                bool(fields.get("is_chat")),
            )
            fits_kind = info.kind != "image" or (len(info.shape) == 3 and min(info.shape) > 0)
            if not (fits_kind and 0 < math.prod(info.shape) <= MAX_ROW_BYTES):
                raise ValueError(f"the shape {list(info.shape)}")
            return info
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise DataError(
                f"The stored description of the data is damaged ({error!r}). Export the model again."
            ) from error


@dataclass(frozen=True)
class Dataset:
    """Rows to train on, rows held out, and their description. ``files`` names unlabelled images."""

    name: str
    train: Samples
    val: Samples | None
    info: DataInfo
    files: tuple[str, ...] | None = None


def describe_text(
    encoder: Encoder, classes: int | None = None, names: tuple[str, ...] | None = None
) -> DataInfo:
    if isinstance(encoder, Tokenizer):
        return DataInfo("text", (encoder.length,), classes, names, tokenizer=encoder)
    return DataInfo("text", (encoder.length,), classes, names, vocabulary=encoder)


def describe_images(train: Samples, classes: int | None, names: tuple[str, ...] | None = None) -> DataInfo:
    """Takes the channel statistics from a fixed sample of rows, so that the cost is bounded."""
    first = next(iter(train.take([0]).inputs.values()))
    count = min(len(train), max(64, _STATISTICS_ELEMENTS // first.size))
    rows = np.random.default_rng(0).choice(len(train), count, replace=False)
    images = next(iter(train.take(rows).inputs.values()))
    mean = images.mean(axis=(0, 2, 3), dtype=np.float64)
    std = images.std(axis=(0, 2, 3), dtype=np.float64)
    std[std < 1e-12] = 1  # A constant channel must not divide by zero.
    return DataInfo("image", first.shape[1:], classes, names, tuple(mean.tolist()), tuple(std.tolist()))
