"""Rows of data, and the batches taken from them."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onward.data.augment import sample_bits
from onward.data.targets import Target, arrays_in, map_arrays
from onward.errors import DataError
from onward.ir import Array

if TYPE_CHECKING:
    from onward.data.dataset import DataInfo

Augmentation = Callable[[Array, NDArray[np.uint64]], Array]
Conversion = Callable[[dict[str, Array]], dict[str, Array]]

UNNAMED_INPUT = "x"
_SCAN_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Batch:
    """C-contiguous arrays of equal length. A single unnamed input has the key ``"x"``."""

    inputs: dict[str, Array]
    target: Target

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))


@dataclass(frozen=True)
class LazyRows:
    """Rows that are computed when a batch needs them. Their source must be validated beforehand."""

    length: int
    read: Callable[[NDArray[np.int64]], Array]

    @classmethod
    def of(cls, stored: Array, prepare: Callable[[Array], Array]) -> "LazyRows":
        return cls(len(stored), lambda rows: prepare(stored[rows]))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: NDArray[np.int64]) -> Array:
        return self.read(rows)


class Batching(Protocol):
    """How rows of different lengths share batches."""

    def arrange(self, order: Array, lengths: Array, update: int, generator: np.random.Generator) -> Array:
        """A shuffled epoch in a better order. `update` rows in turn make an update."""

    def __call__(self, batch: Batch) -> Batch:
        """The padded rows in a form with less padding."""


class Samples:
    """Validated rows: one or more inputs, and perhaps a target, or a tuple or dict of targets.

    ``pixels`` names the inputs that hold 0..255 and become float32 in 0..1 batch by batch; other inputs
    pass through as they are. ``augmentation`` maps rows of the first input, with 64 random bits for each,
    to new rows. ``raw`` lets text through, and NaN in the inputs, for a model that handles them itself.
    """

    def __init__(
        self,
        inputs: Array | Mapping[str, Array | LazyRows],
        target: Target = None,
        *,
        pixels: Collection[str] = (),
        augmentation: Augmentation | None = None,
        raw: bool = False,
    ) -> None:
        named = inputs if isinstance(inputs, Mapping) else {UNNAMED_INPUT: inputs}
        if not named:
            raise DataError("The data has no inputs. Give an array, or a dict of arrays by input name.")
        self._inputs = {
            name: rows
            if isinstance(rows, LazyRows)
            else checked_rows(rows, f"Input {name!r}", text=raw, nan=raw)
            for name, rows in named.items()
        }
        self._kept: NDArray[np.int64] | None = None  # A subset holds row indices, and copies no input.
        self._pixels = frozenset(pixels)
        self._augmentation = augmentation
        self._conversions: tuple[Conversion, ...] = ()
        self._batching: Batching | None = None
        self._lengths = np.zeros(0, np.int64)
        self.read_as: DataInfo | None = None  # Set by `load_dataset`, and cleared by `map_inputs`.
        self._target_augmentation: Augmentation | None = None
        self._target = None if target is None else _checked_target(target, "The target", text=raw)

        lengths = {repr(name): len(rows) for name, rows in self._inputs.items()}
        for number, array in enumerate(arrays_in(self._target), 1):
            lengths["the target" if array is self._target else f"target {number}"] = len(array)
        check_lengths(lengths)

    def __len__(self) -> int:
        return len(next(iter(self._inputs.values())) if self._kept is None else self._kept)

    @property
    def is_augmented(self) -> bool:
        return self._augmentation is not None

    @property
    def augmentation(self) -> Augmentation | None:
        return self._augmentation

    @property
    def has_pixels(self) -> bool:
        """Whether the first input is stored as images of bytes."""
        name, rows = next(iter(self._inputs.items()))
        return name in self._pixels and rows[np.zeros(1, np.int64)].dtype == np.uint8

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    @property
    def target(self) -> Target:
        return self._target

    def take(self, indices: ArrayLike, *, seed: int | None = None, epoch: int = 0) -> Batch:
        """Copies these rows into a batch. They are augmented only when ``seed`` is given."""
        rows = np.asarray(indices, dtype=np.int64).reshape(-1)
        stored = rows if self._kept is None else self._kept[rows]
        inputs = {name: array[stored] for name, array in self._inputs.items()}
        target = map_arrays(lambda array: array[rows], self._target)
        if self._augmentation is not None and seed is not None and len(rows):
            first, bits = next(iter(inputs)), sample_bits(seed, epoch, rows % len(self))
            inputs[first] = self._augmentation(inputs[first], bits)
            if self._target_augmentation:
                target = self._target_augmentation(target, bits)
        for name, array in inputs.items():
            inputs[name] = _unit_range(array) if name in self._pixels else np.ascontiguousarray(array)
        for convert in self._conversions:
            inputs = convert(inputs)
        batch = Batch(inputs, map_arrays(_for_batch, target))
        return self._batching(batch) if self._batching else batch

    def arranged(self, order: Array, update: int, generator: np.random.Generator) -> Array:
        if self._batching is None:
            return order
        lengths = self._lengths if self._kept is None else self._lengths[self._kept]
        return self._batching.arrange(order, lengths, update, generator)

    def head(self, n: int) -> "Samples":
        """The first ``n`` rows, or all of them if there are fewer."""
        if n < 1:
            raise DataError(f"Cannot keep the first {n} rows of the data. Ask for at least 1.")
        return self.subset(slice(n))

    def subset(self, rows: slice | Array) -> "Samples":
        kept = (np.arange(len(self)) if self._kept is None else self._kept)[rows]
        return self._copy(_kept=kept, _target=map_arrays(lambda array: array[rows], self._target))

    def with_target(self, target: Target) -> "Samples":
        """Integers may be stored in a narrow type, as masks are. Batches widen them."""
        return self._copy(_target=target)

    def with_augmentation(self, of_input: Augmentation, of_target: Augmentation | None = None) -> "Samples":
        """Both get the same random bits for a row."""
        return self._copy(_augmentation=of_input, _target_augmentation=of_target)

    def with_info(self, read_as: "DataInfo | None") -> "Samples":
        return self._copy(read_as=read_as)

    def map_inputs(self, convert: Conversion) -> "Samples":
        """The same rows, with the inputs of each batch passed through ``convert`` last."""
        return self._copy(read_as=None, _conversions=(*self._conversions, convert))

    def with_batching(self, batching: Batching, lengths: Array) -> "Samples":
        stored = np.zeros(len(next(iter(self._inputs.values()))), np.int64)
        stored[slice(None) if self._kept is None else self._kept] = lengths
        return self._copy(_batching=batching, _lengths=stored)

    def padded(self) -> "Samples":
        """The same rows, without `with_batching`."""
        return self._copy(_batching=None)

    def unconverted(self) -> "Samples":
        """The rows as they were read, before any `map_inputs`."""
        return self._copy(_conversions=(), _batching=None)

    def _copy(self, **changes: object) -> "Samples":
        """A shallow copy with some attributes changed. The rows are not validated again."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def _checked_target(target: Target, what: str, *, text: bool) -> Target:
    if isinstance(target, Mapping):
        return {key: _checked_target(rows, f"{what} {key!r}", text=text) for key, rows in target.items()}
    if isinstance(target, tuple) and target and all(getattr(rows, "ndim", 0) for rows in target):
        return tuple(_checked_target(rows, f"{what} {n}", text=text) for n, rows in enumerate(target, 1))
    rows = checked_rows(target, what, text=text)
    return rows.astype(np.int64, copy=False) if rows.dtype.kind in "iu" else rows


def _for_batch(target: Array) -> Array:
    return np.ascontiguousarray(target, np.int64 if target.dtype.kind == "i" else None)


def check_lengths(lengths: Mapping[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {rows} rows" for name, rows in lengths.items())
        raise DataError(f"The arrays differ in length: {counts}. Give each one row per sample.")


def checked_rows(rows: ArrayLike, what: str, *, text: bool = False, nan: bool = False) -> Array:
    """Returns ``rows`` as a non-empty array of finite numbers. ``what`` names it in errors."""
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise DataError(f"{what} has rows of different shapes. Pad them to one shape.") from error
    if text and array.dtype.kind in "OSU" and array.ndim and array.size:
        return array.astype(str) if array.dtype.kind == "O" else array
    # can_cast admits the low-precision floats of ml_dtypes, whose kind is "V".
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float64):
        held = {"O": "Python objects", "U": "text", "S": "text"}.get(array.dtype.kind, array.dtype.name)
        raise DataError(f"{what} holds {held}. Convert it to an array of integers or floats.")
    if array.ndim == 0:
        raise DataError(f"{what} is a single number. Give an array with one row per sample.")
    if array.size == 0:
        raise DataError(f"{what} is empty (shape {list(array.shape)}). Give at least one sample.")
    if array.dtype.kind not in "biu" and not nan:
        _refuse_non_finite(array, what)
    return array


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    """Yields slices of rows with their offsets, so that a mapped array is never in memory whole."""
    step = max(1, _SCAN_ELEMENTS // array[:1].size)
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def _refuse_non_finite(array: Array, what: str) -> None:
    for start, piece in pieces(array):
        finite = np.isfinite(piece)
        if not finite.all():
            row, *inside = map(int, np.unravel_index(finite.argmin(), finite.shape))
            place = f"row {start + row}" + (f", at {inside}" if inside else "")
            raise DataError(f"{what} has NaN or infinity in {place}. Drop such rows or fill them in.")


def _unit_range(pixels: Array) -> Array:
    scaled = pixels.astype(np.float32, order="C")
    scaled /= np.float32(255)
    return scaled
