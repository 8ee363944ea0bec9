"""Data sets of image files: a folder for each class, or for prediction any folder or one file."""

import math
import os
import shutil
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onward.data.augment import PhotoAugmentation
from onward.data.dataset import DataInfo, Dataset, describe_images
from onward.data.labels import Classes, as_target
from onward.data.order import shuffled
from onward.data.readers.files import HELD_OUT, IMAGE_SUFFIXES, errors_about, listed
from onward.data.readers.images import ImageShape, decode, shape_of
from onward.data.readers.spool import spooled
from onward.data.request import Request
from onward.data.samples import UNNAMED_INPUT, LazyRows, Samples
from onward.errors import DataError, warn
from onward.ir import Array

# Up to this size, images are decoded once, into a temporary file. Beyond, they are decoded batch by batch.
DECODED_BYTES = 1 << 33
_JUDGED_IMAGES = 128
_CHUNK_BYTES = 1 << 23
_LARGEST_KEPT_SIDE, _USUAL_SIDE = 256, 224
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
_LAYOUT = "Put the images of each class into a folder of its name, as in photos/cat/1.jpg."


def load_images(path: Path, request: Request) -> Dataset:
    if request.labelled:
        return _labelled(path, request)
    files = (images_in(path) if path.is_dir() else [path])[: request.limit]
    rows = image_samples(files, None, common_shape(files, request))
    info = request.like or describe_images(rows, None)
    return Dataset(path.resolve().stem, rows, None, info, tuple(map(str, files)))


def _labelled(root: Path, request: Request) -> Dataset:
    if not root.is_dir():
        raise DataError(f"{root} is one image, and has no label. {_LAYOUT}")
    splits = [_by_class(folder) for folder in _split_folders(root)]
    with errors_about(root):
        classes = Classes.of(Counter(folder.name for folder in splits[0].values()), request)
    chosen = [shuffled(list(split))[: request.limit] for split in splits]
    shape = common_shape(chosen[0], request)
    parts, count = [], None
    for split, files in zip(splits, chosen, strict=True):
        numbers = {f: classes.number(f.name, f"The folder {f}") for f in dict.fromkeys(split.values())}
        target, count = as_target(np.array([numbers[split[file]] for file in files]), classes, request)
        parts.append(image_samples(files, target, shape))
    info = describe_images(parts[0], count, classes.names)
    if request.like:
        info = replace(request.like, classes=count, class_names=classes.names)
    return Dataset(
        root.resolve().name, augmented(parts[0], info, request), parts[1] if len(parts) > 1 else None, info
    )


def augmented(samples: Samples, info: DataInfo, request: Request) -> Samples:
    if not request.augments:
        return samples
    labels = [label.name for label in info.table.labels] if info.table else None
    drawn = samples.take(np.linspace(0, len(samples) - 1, min(len(samples), _JUDGED_IMAGES))).inputs
    change = PhotoAugmentation.suiting(next(iter(drawn.values())), info.class_names or labels)
    return samples.with_augmentation(change, change.masks if info.masks else None)


def _split_folders(root: Path) -> list[Path]:
    """The training folder and perhaps the held-out one. A class may be called "train", too."""
    inside = {folder.name.strip().lower(): folder for folder in entries_of(root) if folder.is_dir()}
    nested = {name: path for name, path in inside.items() if any(e.is_dir() for e in entries_of(path))}
    if len(inside) == 1 and nested and not nested.keys() & {"train", "training"}:
        return _split_folders(*nested.values())  # An archive often unpacks into one extra folder.
    train = nested.get("train") or nested.get("training")
    held = [nested[name] for name in HELD_OUT if name in nested][:1]
    if train:
        return [train, *held]
    if inside.keys() <= {"train", "training", *HELD_OUT} and inside:
        raise DataError(f"{root} has no folder train with a folder for each class. {_LAYOUT}")
    return [root]


def _by_class(split: Path) -> dict[Path, Path]:
    """Maps each image to the folder of its class."""
    files = images_in(split)
    depth = len(split.parts)
    folders = {name: split / name for name in {file.parts[depth] for file in files}}
    found = {file: folders[file.parts[depth]] for file in files if len(file.parts) > depth + 1}
    if not found:
        raise DataError(f"{split} has images, but no folders of classes. {_LAYOUT}")
    if loose := [file.name for file in files if file not in found]:
        warn(f"{split}: Images outside a class's folder are left out: {listed(loose)}.")
    used = set(found.values())
    if empty := [entry.name for entry in entries_of(split) if entry.is_dir() and entry not in used]:
        warn(f"{split}: Folders without images are no classes: {listed(empty)}.")
    return found


def images_in(folder: Path) -> list[Path]:
    images: list[Path] = []
    strays: list[Path] = []
    for file in _walk(folder):
        (images if file.suffix.lower() in IMAGE_SUFFIXES else strays).append(file)
    others = listed([str(file.relative_to(folder)) for file in strays])
    if not images:
        held = f", only {others}. Name one file, or save" if strays else ". Save"
        raise DataError(f"{folder} holds no images{held} the images as PNG or JPEG.")
    if strays:
        warn(f"{folder}: Files that are not images in a known format are left out: {others}.")
    return images


def _walk(root: Path) -> Iterator[Path]:
    """Yields the files in sorted order. It follows symbolic links, except those that form a loop."""
    pending: list[tuple[Path, frozenset[str]]] = [(root, frozenset())]
    while pending:
        folder, above = pending.pop()
        if (real := os.path.realpath(folder)) not in above:
            entries = {entry: entry.is_dir() for entry in entries_of(folder)}
            yield from (entry for entry, is_folder in entries.items() if not is_folder)
            pending += [(entry, above | {real}) for entry in reversed(entries) if entries[entry]]


def entries_of(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES]


def common_shape(files: Sequence[Path], request: Request) -> ImageShape:
    if request.like:
        channels, height, width = request.like.shape
        return channels, height, width
    shapes = Counter(map(shape_of, files))
    channels = max(shape[0] for shape in shapes)
    if size := request.model.image_size or (request.image_size and (request.image_size,) * 2):
        return channels, size[0], size[1]
    height, width = (statistics.median_low(shape[axis] for shape in shapes.elements()) for axis in (1, 2))
    scale = _USUAL_SIDE / max(height, width) if max(height, width) > _LARGEST_KEPT_SIDE else 1
    return channels, max(1, round(height * scale)), max(1, round(width * scale))


def image_samples(files: Sequence[Path], target: Array | None, shape: ImageShape) -> Samples:
    room = min(DECODED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
    rows: Array | LazyRows
    if len(files) * math.prod(shape) <= room:
        step = max(1, _CHUNK_BYTES // math.prod(shape))
        rows = spooled(decode(files[start : start + step], shape) for start in range(0, len(files), step))
    else:
        rows = LazyRows(len(files), lambda indices: decode([files[index] for index in indices], shape))
    return Samples({UNNAMED_INPUT: rows}, target, pixels=[UNNAMED_INPUT])
