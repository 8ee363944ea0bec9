"""MNIST and Fashion-MNIST, which share the IDX format and their file names."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onward.data.builtin.archives import (
    MAX_UNPACKED_BYTES,
    REPLACE_IT,
    MissingFilesError,
    find_file,
    open_unpacked,
)
from onward.data.dataset import Dataset, describe_images
from onward.data.request import Request
from onward.data.samples import UNNAMED_INPUT, Samples
from onward.errors import DataError
from onward.ir import Array

_UNSIGNED_BYTES = 0x800


@dataclass(frozen=True)
class IdxReader:
    name: str
    class_names: tuple[str, ...]
    torchvision_folder: str

    def __call__(self, folder: Path, request: Request) -> Dataset:
        train, val = self._split(folder, "train"), self._split(folder, "t10k")
        return Dataset(self.name, train, val, describe_images(train, len(self.class_names), self.class_names))

    def _split(self, folder: Path, split: str) -> Samples:
        image_file = self._find(folder, f"{split}-images-idx3-ubyte")
        label_file = self._find(folder, f"{split}-labels-idx1-ubyte")
        images, labels = _read_idx(image_file, rank=3), _read_idx(label_file, rank=1)
        if len(images) != len(labels):
            raise DataError(
                f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels. "
                "Fetch both again."
            )
        if labels.max() >= len(self.class_names):
            raise DataError(
                f"{label_file} has the label {labels.max()}, which {self.name} lacks. {REPLACE_IT}"
            )
        return Samples(images[:, None], labels, pixels=[UNNAMED_INPUT])

    def _find(self, folder: Path, name: str) -> Path:
        # Some unpackers write train-images.idx3-ubyte.
        spellings = (f"{name}.gz", name, name.replace("-idx", ".idx"))
        places = ("", "raw/", f"{self.torchvision_folder}/raw/")
        if path := find_file(folder, (place + spelling for place in places for spelling in spellings)):
            return path
        raise MissingFilesError(f"{folder} holds neither {name}.gz nor {name}.")


def _read_idx(path: Path, rank: int) -> Array:
    header = struct.Struct(f">{1 + rank}I")
    with open_unpacked(path) as file:
        magic, *shape = header.unpack(file.read(header.size).ljust(header.size, b"\0"))
        size = math.prod(shape)
        if magic != _UNSIGNED_BYTES + rank or not 0 < size <= MAX_UNPACKED_BYTES:
            raise DataError(
                f"{path} is not an IDX file of {'labels' if rank == 1 else 'images'}. {REPLACE_IT}"
            )
        content = file.read(size + 1)
    if len(content) != size:
        raise DataError(f"{path} does not hold the {size:,} bytes that its header declares. {REPLACE_IT}")
    return np.frombuffer(content, np.uint8).reshape(shape)
