"""The IMDB film reviews: one text file each, in a folder by split and sentiment."""

from pathlib import Path

import numpy as np

from onward.data.builtin.archives import MissingFilesError, read_members
from onward.data.dataset import Dataset, describe_text
from onward.data.order import shuffled
from onward.data.request import Request
from onward.data.samples import Samples
from onward.data.text import decode_text
from onward.data.tokenizer import TokenRows
from onward.data.vocabulary import USUAL_LENGTH, Vocabulary
from onward.ir import Array

ARCHIVE = "aclImdb_v1.tar.gz"
_CLASS_NAMES = ("negative", "positive")
_FOLDERS = ("train/neg", "train/pos", "test/neg", "test/pos")


def read_imdb(folder: Path, request: Request) -> Dataset:
    members = read_members(folder, ARCHIVE, "aclImdb", [f"{part}/[!.]*.txt" for part in _FOLDERS])
    if missing := [part for part in _FOLDERS if not any(name.startswith(part) for name in members)]:
        raise MissingFilesError(f"The imdb files in {folder} have no reviews in {', '.join(missing)}.")
    (train_texts, train_labels), (val_texts, val_labels) = _split(members, "train"), _split(members, "test")
    encoder = request.encoder or Vocabulary.build(train_texts, length=request.max_length or USUAL_LENGTH)
    train, val = (
        Samples(TokenRows(encoder).add(texts[: request.limit]).finish(), labels[: request.limit])
        for texts, labels in ((train_texts, train_labels), (val_texts, val_labels))
    )
    return Dataset("imdb", train, val, describe_text(encoder, len(_CLASS_NAMES), _CLASS_NAMES))


def _split(members: dict[str, bytes], split: str) -> tuple[list[str], Array]:
    names = shuffled(sorted(name for name in members if name.startswith(split)))
    labels = np.array([name.startswith(f"{split}/pos/") for name in names], np.int64)
    return [decode_text(members.pop(name), name) for name in names], labels
