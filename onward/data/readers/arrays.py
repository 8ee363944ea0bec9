"""What a file's arrays mean: which inputs are images, and whether a target holds classes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onward.data.dataset import DataInfo
from onward.data.readers import spool
from onward.data.samples import LazyRows, pieces
from onward.errors import DataError
from onward.ir import Array

Targets = Literal["labels", "values"]

IGNORED_LABEL = -100
MAX_CLASSES = 1_000_000
_SMALLEST_IMAGE_SIDE = 4
_SAMPLE_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class InputLayout:
    """How an input array is stored. It is chosen from the training rows, and applied to every split."""

    image: bool = False
    channels_last: bool = False
    pixels: bool = False

    @classmethod
    def of(cls, array: Array) -> "InputLayout":
        if array.ndim == 3:
            height, width = array.shape[1:]
            if array.dtype == np.uint8:
                image = min(height, width) >= _SMALLEST_IMAGE_SIDE
            else:
                # [N, time, features] has this rank too, so other types need more evidence.
                square = height == width >= 2 * _SMALLEST_IMAGE_SIDE
                image = square and array.dtype.kind == "f" and _within(array, 1)
            return cls(image, pixels=image and array.dtype == np.uint8)
        if array.ndim == 4:
            pixels = array.dtype.kind in "iu" and _within(array, 255)
            for channels in ((1, 3), (4,)):
                if array.shape[1] in channels:
                    return cls(True, False, pixels)
                if array.shape[3] in channels and min(array.shape[1:3]) >= _SMALLEST_IMAGE_SIDE:
                    return cls(True, True, pixels)
        return cls()

    @classmethod
    def like(cls, array: Array, info: DataInfo) -> "InputLayout":
        """Chooses the layout for a model that was trained on the data that ``info`` describes."""
        if info.kind != "image":
            return cls()
        guess = cls.of(array)
        if guess.image or array.ndim not in (3, 4):
            return guess
        return cls(True, pixels=array.dtype.kind in "iu" and _within(array, 255))

    def rows(self, array: Array, name: str) -> Array | LazyRows:
        """A large array stays as it is stored. It is checked now, and converted batch by batch."""
        if self.pixels and array.dtype != np.uint8 and not _within(array, 255):
            raise DataError(f"Array {name!r} has pixels outside 0..255. Save all the images as floats.")
        if array.nbytes <= spool.IN_MEMORY_BYTES:
            return self._apply(array, name)
        for _, piece in pieces(array) if array.dtype.kind == "f" and array.itemsize > 4 else ():
            _float32(piece, name)
        return LazyRows.of(array, lambda rows: self._apply(rows, name))

    def _apply(self, array: Array, name: str) -> Array:
        if not self.image:
            if array.dtype.kind == "b":
                return array
            return _float32(array, name) if array.dtype.kind == "f" else array.astype(np.int64, copy=False)
        if array.ndim == 3:
            array = array[:, None]
        elif self.channels_last:
            array = array.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(array, np.uint8) if self.pixels else _float32(array, name)


def read_targets(
    targets: dict[str, Array], kind: Targets | None, ignored: int, limit: int | None
) -> tuple[dict[str, Array], int | None]:
    """Each split's target, as int64 labels or float32 values, and the number of classes if there are any."""
    if kind != "values" and all(map(is_one_hot, targets.values())):
        width = next(iter(targets.values())).shape[1]
        if limit and width > limit:
            raise DataError(
                f"The labels are one-hot rows of {width}, but the model has {limit} classes. "
                f"Give it a new head with --classes {width}."
            )
        return {name: rows.argmax(axis=1).astype(np.int64) for name, rows in targets.items()}, width
    if kind == "values" or not _are_labels(list(targets.values()), expected=kind == "labels"):
        values = {name: rows[:, None] if rows.ndim == 1 else rows for name, rows in targets.items()}
        return {name: _float32(rows, name) for name, rows in values.items()}, None
    labels = {name: _labels(rows, name, ignored, limit) for name, rows in targets.items()}
    highest = max(int(rows.max(initial=0, where=rows != ignored)) for rows in labels.values())
    return labels, max(2, highest + 1)


def _are_labels(targets: list[Array], *, expected: bool) -> bool:
    if all(rows.dtype.kind != "f" for rows in targets):
        return True
    if any(rows.size != len(rows) for rows in targets):
        return False
    if expected:
        return all(np.array_equal(rows, rows.round()) for rows in targets)
    # Floats count as labels only if they are 0, 1, ... with none missing, and repeat.
    values = np.concatenate([rows.reshape(-1) for rows in targets])
    distinct = np.unique(values)
    return 2 <= len(distinct) <= len(values) // 2 and np.array_equal(distinct, np.arange(len(distinct)))


def _labels(rows: Array, name: str, ignored: int, limit: int | None) -> Array:
    wrong = ((rows < 0) & (rows != ignored)) | (rows.astype(np.float64) >= MAX_CLASSES)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise DataError(
            f"Array {name!r} has the label {rows[place]} in row {place[0]}. Number the classes from 0, below "
            f"{MAX_CLASSES:,}, or save the array as floats for regression."
        )
    if limit and (beyond := (rows >= limit) & (rows != ignored)).any():
        place = tuple(np.argwhere(beyond)[0])
        raise DataError(
            f"Array {name!r} has the label {rows[place]} in row {place[0]}, but the model's end at "
            f"{limit - 1}. Correct it, or train a new head with --classes {int(rows[beyond].max()) + 1}."
        )
    return (rows[:, 0] if rows.shape[1:] == (1,) else rows).astype(np.int64)


def is_one_hot(rows: Array) -> bool:
    if rows.ndim != 2 or rows.shape[1] < 2:
        return False
    return bool(np.count_nonzero(rows) == len(rows) and (rows.max(axis=1) == 1).all())


def is_multi_hot(rows: Array) -> bool:
    """Whether each row is several values that are all 0 or 1."""
    if rows.ndim != 2 or rows.shape[1] < 2 or rows.dtype.kind in "SU":
        return False
    return all(((piece == 0) | (piece == 1)).all() for _, piece in pieces(rows))


def needs_float64(size: Array | float, spread: Array | float) -> bool:
    """Whether float32 would move some numbers of this size by over a thousandth of their spread."""
    return bool(np.any((spread > 0) & (np.abs(size) > spread * 2**14)))


def loses_precision(array: Array) -> bool:
    """Whether float32 would lose the differences between the rows."""
    if array.dtype.kind != "f" or array.itemsize <= 4:
        return False
    sample = array[:: min(array.size // _SAMPLE_ELEMENTS + 1, len(array) // 16 + 1)]
    with np.errstate(all="ignore"):  # what is too large for float32 is refused later
        spread = np.ptp(sample, axis=0)
        # A constant column that varies only by rounding error does not count.
        return needs_float64(sample[0], np.where(spread > 1e-13 * np.abs(sample[0]), spread, 0))


def _within(array: Array, top: int) -> bool:
    return bool(array.min() >= 0 and array.max() <= top)


def _float32(array: Array, name: str) -> Array:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(array, np.float32)
    except FloatingPointError as error:
        raise DataError(f"Array {name!r} has values too large for float32. Scale them down.") from error
