"""CIFAR-10 and CIFAR-100, in their binary version: the Python version is a pickle."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onward.data.augment import CropAndFlip
from onward.data.builtin.archives import REPLACE_IT, MissingFilesError, read_members
from onward.data.dataset import Dataset, describe_images
from onward.data.request import Request
from onward.data.samples import UNNAMED_INPUT, Samples
from onward.errors import DataError
from onward.ir import Array

_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class CifarReader:
    """A record is ``label_bytes`` labels, of which the last is the finest, and then the pixels."""

    name: str
    archive: str
    root: str
    train_files: tuple[str, ...]
    test_file: str
    names_file: str
    classes: int
    label_bytes: int

    def __call__(self, folder: Path, request: Request) -> Dataset:
        required = (*self.train_files, self.test_file)
        members = read_members(folder, self.archive, self.root, (*required, self.names_file))
        if missing := [file for file in required if file not in members]:
            raise MissingFilesError(f"The binary {self.name} files in {folder} lack {', '.join(missing)}.")

        def split(files: tuple[str, ...], augmentation: CropAndFlip | None) -> Samples:
            parts = [self._records(members.pop(file), f"{file} in {folder}") for file in files]
            images = np.concatenate([part[:, self.label_bytes :] for part in parts]).reshape(-1, *_SHAPE)
            labels = np.concatenate([part[:, self.label_bytes - 1] for part in parts])
            return Samples(images, labels, pixels=[UNNAMED_INPUT], augmentation=augmentation)

        train = split(self.train_files, None if request.augment is False else CropAndFlip())
        names = tuple(members.get(self.names_file, b"").decode(errors="replace").split())
        info = describe_images(train, self.classes, names if len(names) == self.classes else None)
        return Dataset(self.name, train, split((self.test_file,), None), info)

    def _records(self, content: bytes, origin: str) -> Array:
        width = self.label_bytes + math.prod(_SHAPE)
        if not content or len(content) % width:
            raise DataError(f"{origin} is not made of whole {width}-byte {self.name} records. {REPLACE_IT}")
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        if (highest := records[:, self.label_bytes - 1].max()) >= self.classes:
            raise DataError(f"{origin} has the label {highest}, which {self.name} lacks. {REPLACE_IT}")
        return records
