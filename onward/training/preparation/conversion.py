"""Converts batches to the inputs that a model file declares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from onward.data.readers.arrays import needs_float64
from onward.data.samples import UNNAMED_INPUT
from onward.errors import DataError, OnwardError
from onward.frontend.imported.interface import Port
from onward.ir import Array, Shape

_CHANNELS = (1, 3, 4)
LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)


class InputSpec(NamedTuple):
    """The dtype and the shape of one row of an input. None stands for a dynamic size or an unknown rank."""

    dtype: str = "unknown"
    row: tuple[int | None, ...] | None = None

    @classmethod
    def of(cls, port: Port) -> "InputSpec":
        sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in port.shape or ())
        return cls(port.dtype, sizes[1:] if sizes else None)

    def accepts(self, shape: Shape) -> bool:
        if self.row is None:
            return True
        return len(shape) == len(self.row) and all(
            a in (None, b) for a, b in zip(self.row, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"[{', '.join(['batch', *('?' if size is None else str(size) for size in self.row or ())])}]"


@dataclass(frozen=True)
class Conversion:
    """Turns a batch's inputs into what the model takes. Images come as NCHW in 0..1."""

    declared: Mapping[str, InputSpec]
    images: bool
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    image_size: int | None = None

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Array]:
        first, converted = next(iter(inputs)), {}
        for key, name in self._names(inputs).items():
            array, declared = inputs[key], self.declared.get(name, InputSpec())
            if key == first:
                array = self._image(array, name, declared) if self.images else self._normalised(array)
            converted[name] = np.ascontiguousarray(_shaped(array, name, declared))
        return converted

    def _names(self, inputs: Mapping[str, Array]) -> dict[str, str]:
        if not self.declared:
            return {key: key for key in inputs}
        if len(inputs) == len(self.declared) == 1:
            return dict(zip(inputs, self.declared, strict=True))
        if missing := [name for name in self.declared if name not in inputs]:
            held = "one unnamed input" if list(inputs) == [UNNAMED_INPUT] else ", ".join(map(repr, inputs))
            raise DataError(
                f"The model takes {', '.join(map(repr, missing))}, but the data has {held}. Save a .npz file "
                "with an array under the name of each input, and y."
            )
        return {name: name for name in self.declared}

    def _image(self, images: Array, name: str, declared: InputSpec) -> Array:
        channels, height, width = images.shape[1:]
        size = self.image_size
        wanted, last = image_layout(declared, (channels, size or height, size or width), name)
        if size and wanted[1:] != (size, size):
            raise OnwardError(f"The model's input {name!r} is fixed at {declared}. Leave --image-size out.")
        images = self._normalised(_with_channels(_resized(images, wanted[1], wanted[2]), wanted[0]))
        if "int" in declared.dtype:
            images = (images if self.std else images * 255).round()
        return images.transpose(0, 2, 3, 1) if last else images

    def _normalised(self, array: Array) -> Array:
        """Per channel for images, and otherwise per feature of the last axis."""
        if not self.mean and not self.std:
            return array
        count, shape = (array.shape[1], (-1, 1, 1)) if self.images else (array.shape[-1], (-1,))
        mean, std = np.array(self.mean or [0], np.float64), np.array(self.std or [1], np.float64)
        for flag, values in (("--mean", mean), ("--std", std)):
            if len(values) not in (1, count):
                what = "channel" if self.images else "feature"
                raise OnwardError(
                    f"{flag} has {len(values)} numbers. Give one, or one for each {what} ({count})."
                )
        dtype = np.dtype("f8" if array.dtype == np.float64 or needs_float64(mean, std) else "f4")
        shifted: Array = array.astype(dtype, copy=False) - mean.astype(dtype).reshape(shape)
        normalised: Array = (shifted / std.astype(dtype).reshape(shape)).astype(np.float32, copy=False)
        return normalised


def image_layout(declared: InputSpec, own: Shape, name: str) -> tuple[Shape, bool]:
    """The (channels, height, width) that the model wants, and whether the channels come last."""
    row = declared.row
    if row is None or declared.accepts(own):
        return own, False
    if len(row) == 3 and declared.accepts((*own[1:], own[0])):
        return own, True
    if row in ((None,), (math.prod(own),)):  # a flat input implies no image size to resize to
        return own, False
    if len(row) == 2 and own[0] in (1, 3):
        return (1, row[0] or own[1], row[1] or own[2]), False
    if len(row) == 3:
        last = row[2] in _CHANNELS and row[0] not in (1, 3)
        wanted = (row[2], row[0], row[1]) if last else row
        if wanted[0] in (None, own[0]) or {wanted[0], own[0]} <= {1, 3} or (wanted[0], own[0]) == (3, 4):
            return tuple(size or other for size, other in zip(wanted, own, strict=True)), last
    raise _mismatch(name, declared, own)


def _with_channels(images: Array, channels: int) -> Array:
    if images.shape[1] == 1:
        return np.broadcast_to(images, (len(images), channels, *images.shape[2:]))
    if channels == 1:
        grey: Array = (images * LUMA).sum(axis=1, keepdims=True)
        return grey
    return images[:, :channels]


def _resized(images: Array, height: int, width: int) -> Array:
    if images.shape[2:] == (height, width):
        return images
    resized: Array = _bilinear(images.shape[2], height) @ images @ _bilinear(images.shape[3], width).T
    return resized


@cache
def _bilinear(old: int, new: int) -> Array:
    """The [new, old] resampling matrix. The filter widens when shrinking, which antialiases."""
    scale = old / new
    distance = np.abs((np.arange(new)[:, None] + 0.5) * scale - (np.arange(old) + 0.5))
    weights = np.maximum(1 - distance / max(scale, 1), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _shaped(array: Array, name: str, declared: InputSpec) -> Array:
    """Flattens, unflattens, and adds or drops axes of size 1. It never guesses the order of two axes."""
    own, row = array.shape[1:], declared.row
    if row is None or declared.accepts(own):
        return array
    size, fixed = math.prod(own), tuple(axis or 0 for axis in row)
    long = tuple(axis for axis in own if axis != 1)
    if len(row) == 1 and row[0] in (None, size):
        return array.reshape(len(array), size)
    if math.prod(fixed) == size and (len(long) <= 1 or long == tuple(axis for axis in fixed if axis != 1)):
        return array.reshape(len(array), *fixed)
    if own[:1] == (1,) and declared.accepts(own[1:]):
        return array[:, 0]
    raise _mismatch(name, declared, own)


def _mismatch(name: str, declared: InputSpec, own: Shape) -> DataError:
    return DataError(
        f"The model's input {name!r} is {declared}, but a row of the data has the shape {list(own)}. "
        "Give data of that shape."
    )
