"""Data sets for segmentation: a folder of images beside a folder of masks with the same names."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from onward.data.dataset import Dataset, describe_images
from onward.data.order import shuffled
from onward.data.readers.arrays import IGNORED_LABEL
from onward.data.readers.files import HELD_OUT, listed
from onward.data.readers.folders import augmented, common_shape, entries_of, image_samples, images_in
from onward.data.readers.images import open_image, shape_of
from onward.data.readers.spool import spooled
from onward.data.request import Request
from onward.data.schema import MaskCoding
from onward.errors import DataError, warn
from onward.ir import Array

_IMAGES, _MASKS = ("images", "image", "imgs"), ("masks", "mask", "annotations")
_MASK_ENDING = re.compile(r"[ _.-]?(mask|seg|segmentation|label|gt)$")
_GREY, _WHITE, _VOID = 0x010101, 0xFFFFFF, 255
_MOST_CLASSES, _MOST_GREY_CLASSES = 256, 16
_LAYOUT = "Put the images into images/, and PNG masks of the same names into masks/."


class _Pixels(NamedTuple):
    colours: Array  # 0xRRGGBB
    indices: Array | None  # if the file has a palette


def mask_folders(root: Path) -> list[tuple[Path, Path]]:
    """The folders of images and of masks, for training and perhaps for the held-out rows. Empty if none."""
    inside = _folders(root)
    images, masks = (next((inside[n] for n in names if n in inside), None) for names in (_IMAGES, _MASKS))
    if images and masks:
        splits = [_splits(_folders(folder)) for folder in (images, masks)]
        return list(zip(*splits, strict=True)) if 0 < len(splits[0]) == len(splits[1]) else [(images, masks)]
    # An archive often unpacks into one extra folder.
    folders = _splits(inside) or [
        folder for folder in inside.values() if len(inside) == 1 and not folder.is_symlink()
    ]
    return [pair for folder in folders for pair in mask_folders(folder)][:2]


def _folders(root: Path) -> dict[str, Path]:
    return {entry.name.strip().lower(): entry for entry in entries_of(root) if entry.is_dir()}


def _splits(inside: dict[str, Path]) -> list[Path]:
    train = inside.get("train") or inside.get("training")
    return [train, *[inside[name] for name in HELD_OUT if name in inside][:1]] if train else []


def load_masks(root: Path, request: Request) -> Dataset:
    if not (root.is_dir() and (folders := mask_folders(root))):
        raise DataError(f"{root} has no folders of images and of masks. {_LAYOUT}")
    splits = [shuffled(_paired(*pair))[: request.limit] for pair in folders]
    shape, stored = (
        common_shape([image for image, _ in splits[0]], request),
        request.like and request.like.masks,
    )
    coding = stored or _coding_of([mask for split in splits for _, mask in split])
    parts = []
    for split in splits:
        masks = spooled(_resized(_classes(image, mask, coding), shape[1:])[None] for image, mask in split)
        parts.append(image_samples([image for image, _ in split], None, shape).with_target(masks))
    names = None if coding.by_index or coding.void else tuple(map(_name_of, coding.colours))
    info = request.like or describe_images(parts[0], None)
    info = replace(info, classes=len(coding.colours), class_names=names, masks=coding)
    return Dataset(
        root.resolve().name, augmented(parts[0], info, request), parts[1] if parts[1:] else None, info
    )


def mask_file(classes: Array, coding: MaskCoding) -> bytes:
    """A PNG of the kind that the model was trained on."""
    palette = np.array([tuple(colour.to_bytes(3)) for colour in coding.colours], np.uint8)
    if coding.by_index:
        (image := Image.fromarray(classes.astype(np.uint8))).putpalette(palette.tobytes())
    else:
        image = Image.fromarray(palette[classes, 0] if _are_grey(coding.colours) else palette[classes])
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _paired(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    def key(file: Path, folder: Path) -> str:
        return file.relative_to(folder).with_suffix("").as_posix().casefold()

    photos, found = images_in(images), {}
    keys = Counter(key(photo, images) for photo in photos)
    for mask in images_in(masks):
        name = next(
            (k for k in (key(mask, masks), _MASK_ENDING.sub("", key(mask, masks))) if k in keys), None
        )
        if name is None:
            raise DataError(
                f"{mask} has no image of its name in {images}. Add the image, or remove the mask."
            )
        if name in found or keys[name] > 1:
            raise DataError(
                f"{mask} is not the only mask or image of its name. Give each pair a name of its own."
            )
        found[name] = mask
    if alone := [photo for photo in photos if key(photo, images) not in found]:
        more = f", nor have {len(alone) - 1:,} more" if alone[1:] else ""
        raise DataError(f"{alone[0]} has no mask of its name in {masks}{more}. Add it, or remove the image.")
    return [(photo, found[key(photo, images)]) for photo in photos]


def _read(path: Path) -> _Pixels:
    with open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            wide = np.asarray(image).astype(np.int64)
            return _Pixels(np.where(wide > 255, wide // 257, wide) * _GREY, None)
        rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
        indices = np.asarray(image) if image.mode == "P" else None
    colours = rgba[..., 0] << 16 | rgba[..., 1] << 8 | rgba[..., 2]
    return _Pixels(colours if indices is not None else colours * (rgba[..., 3] > 0), indices)


def _coding_of(masks: Sequence[Path]) -> MaskCoding:
    counts: Counter[int] = Counter()
    palette: set[tuple[int, int]] = set()  # each index with its colour, and -1 for a file without a palette
    for path in masks:
        colours, indices = _read(path)
        found, firsts, sizes = np.unique(colours if indices is None else indices, True, return_counts=True)
        for value, colour, size in zip(
            found.tolist(), colours.flat[firsts].tolist(), sizes.tolist(), strict=True
        ):
            counts[colour] += size
            palette.add((-1 if indices is None else value, colour))
        if len(counts) > _MOST_CLASSES:
            raise DataError(
                f"{path}: The masks have over {_MOST_CLASSES} colours, as JPEG and smooth resizing leave. "
                "Save them as PNG, with one colour for each class."
            )
    if len(counts) == 1:
        raise DataError(
            f"{masks[0].parent}: All masks are of one colour. Paint each class in a colour of its own."
        )
    by_index, levels = dict(palette), sorted(colour & 255 for colour in counts)
    if not _are_grey(counts):
        if -1 in by_index or len(by_index) < len(palette):
            return MaskCoding(tuple(sorted(counts)))
        count = max(max(by_index.keys() - {_VOID}, default=0) + 1, 2)
        return MaskCoding(tuple(by_index.get(n, n * _GREY) for n in range(count)), True, _VOID)
    if set(levels) <= {0, 255}:
        return MaskCoding((0, _WHITE))
    extremes = sum(size for colour, size in counts.items() if not 16 <= colour & 255 < 240)
    if len(levels) > _MOST_GREY_CLASSES and levels[-2] >= 240 and extremes > 0.8 * counts.total():
        warn("The masks have soft edges. Each grey is read as the nearer of black and white.")
        return MaskCoding((0, _WHITE), is_soft=True)
    largest = max(level for level in levels if level != _VOID)
    if largest < 2 * len(levels) + 20:  # the numbers of the classes, of which a few may not occur
        return MaskCoding(tuple(n * _GREY for n in range(largest + 1)), void=_WHITE)
    return MaskCoding(tuple(sorted(counts)))


def _classes(image: Path, mask: Path, coding: MaskCoding) -> Array:
    colours, indices = _read(mask)
    if colours.shape != (size := shape_of(image)[1:]):
        sizes = [f"{width}x{height}" for height, width in (colours.shape, size)]
        raise DataError(
            f"{mask} has {sizes[0]} pixels, but its image {image} has {sizes[1]}. Give both one size."
        )
    if coding.is_soft:
        return (colours & 255 >= 128).astype(np.int32)
    known = {colour: number for number, colour in enumerate(coding.colours)}
    if coding.by_index and (indices is not None or _are_grey(np.unique(colours).tolist())):
        colours, known = (
            colours & 255 if indices is None else indices,
            {n: n for n in range(len(coding.colours))},
        )
    known |= {} if coding.void is None else {coding.void: IGNORED_LABEL}
    found, places = np.unique(colours, return_inverse=True)
    if unknown := [value for value in found.tolist() if value not in known]:
        shown = listed([str(value) if coding.by_index else _name_of(value) for value in unknown])
        raise DataError(
            f"{mask} has the pixels {shown}, which are none of the model's classes. Correct the mask."
        )
    return np.array([known[value] for value in found.tolist()], np.int32)[places].reshape(colours.shape)


def _resized(classes: Array, size: Sequence[int]) -> Array:
    return np.asarray(Image.fromarray(classes).resize((size[1], size[0]), Image.Resampling.NEAREST), np.int16)


def _are_grey(colours: Sequence[int] | Counter[int]) -> bool:
    return all(colour % _GREY == 0 for colour in colours)


def _name_of(colour: int) -> str:
    return str(colour & 255) if _are_grey([colour]) else f"#{colour:06x}"
