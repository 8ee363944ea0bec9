"""Turns whatever `fit` and `evaluate` are given into this rank's batches, and feeds them to the step."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from onward.data import Batch, Samples, batches
from onward.data.targets import Target, arrays_in, map_arrays
from onward.errors import DataError, warn
from onward.frontend.imported.model import ImportedModel
from onward.frontend.nn.module import Module, input_names, takes_raw_data
from onward.frontend.tensor import as_array
from onward.frontend.tensor.pytorch import is_from_torch
from onward.ir import Array
from onward.runtime import World
from onward.training.preparation.stored import prepared_for
from onward.training.score import Score
from onward.training.signals import LoaderStopped, is_stopping
from onward.training.step.batch import as_targets, has_several
from onward.training.step.stepper import Stepper

_TARGET_KEYS = ("y", "target", "label", "labels")
_FINGERPRINT_ROWS = 64
_NO_BATCHES = "The data yields no batches. An iterator is used up by one pass: give a list."
_FORMS = "a Dataset, Samples, a pair (x, y) of arrays, or a sequence or iterable of such pairs"


class RankBatch(NamedTuple):
    """One rank's batch. `end` is the position in the epoch that all ranks have reached after it."""

    x: Any
    y: Target
    end: int


class RowFeed:
    """Rows that can be taken in any order. A position in the epoch is a row offset."""

    held_bytes, is_rereadable = 0, True

    def __init__(
        self, samples: Samples, batch_size: int, world: World, seed: int | None = None, accumulate: int = 1
    ) -> None:
        """With a seed, the rows are shuffled and augmented."""
        self.samples = samples
        self.length: int | None = len(samples)
        self._batch_size, self._world, self._seed = batch_size, world, seed
        self._accumulate = accumulate

    def epoch(self, epoch: int = 0, start: int = 0) -> Iterator[RankBatch]:
        rows, world = len(self.samples), self._world
        taken = batches(
            self.samples,
            self._batch_size,
            shuffle=self._seed is not None,
            seed=self._seed or 0,
            epoch=epoch,
            rank=world.global_rank,
            world_size=world.world_size,
            start=start,
            accumulate=self._accumulate,
        )
        for number, batch in enumerate(taken, 1):
            end = min(rows, start + number * self._batch_size * world.world_size)
            yield RankBatch(batch.inputs, batch.target, end)

    def replay(self, epoch: int, start: int) -> Iterator[RankBatch]:
        """The batches since the last `drop_held`, which was called at position `start`."""
        return self.epoch(epoch, start)

    def drop_held(self) -> None:
        """Nothing is held, since the order can be drawn again."""

    def describe(self) -> str:
        """The number of rows, and a hash of a few of them that identifies the data."""
        rows = len(self.samples)
        batch = self.samples.padded().take(np.linspace(0, rows - 1, _FINGERPRINT_ROWS).astype(np.int64))
        arrays = arrays_in([batch.inputs, batch.target])
        # Rounded, so that a last digit that depends on the machine does not count.
        with np.errstate(over="ignore"):
            rounded = [array if array.dtype.kind in "SU" else array.astype(np.float16) for array in arrays]
        return f"{rows} rows ({short_digest(b''.join(array.tobytes() for array in rounded))})"


class BatchFeed:
    """The user's own batches, dealt round-robin to the ranks. A position in the epoch is a batch offset."""

    def __init__(self, source: Iterable[Any], world: World, *, hold: bool = False) -> None:
        """`hold` keeps the batches for `replay`, since a loader need not yield the same ones twice."""
        self.length, self.is_rereadable = _length(source), not isinstance(source, Iterator)
        self.held_bytes = 0
        self._source, self._world, self._hold = source, world, hold
        self._held: list[RankBatch] = []

    def epoch(self, epoch: int = 0, start: int = 0) -> Iterator[RankBatch]:
        items, end, rank = islice(self._source, start, None), start, self._world.global_rank
        while turn := self._next_turn(items):
            if end == start and self._world.world_size > 1:
                self._require_one_order(turn[0])
            end += len(turn)
            x, y = split_batch(turn[min(rank, len(turn) - 1)])
            if rank >= len(turn):
                x, y = map_arrays(lambda array: array[:0], (x, y))
            if self._hold:
                self._held.append(RankBatch(x, y, end))
                self.held_bytes += sum(array.nbytes for array in arrays_in(x))
            yield RankBatch(x, y, end)
        if not end:
            raise DataError(_NO_BATCHES)

    def first(self) -> RankBatch:
        """The first batch, the same on all ranks. An iterator still yields it."""
        first = list(islice(self._source, 1))
        if not first:
            raise DataError(_NO_BATCHES)
        if not self.is_rereadable:
            self._source = chain(first, self._source)
        return RankBatch(*split_batch(first[0]), 1)

    def replay(self, epoch: int, start: int) -> Iterator[RankBatch]:
        return iter(self._held)

    def drop_held(self) -> None:
        self._held, self.held_bytes = [], 0

    def describe(self) -> str:
        return f"{self.length or 'streamed'} batches"

    def _next_turn(self, items: Iterator[Any]) -> list[Any]:
        """A batch for each rank."""
        turn, failed = [], False
        try:
            turn = list(islice(items, self._world.world_size))
        except Exception:
            if not (failed := is_stopping()):
                raise
        if self._world.sum(np.array(failed, np.float64)) if self._world.world_size > 1 else failed:
            raise LoaderStopped
        return turn

    def _require_one_order(self, first: Any) -> None:
        """Compares the targets if there are any, since inputs may be augmented at random."""
        x, y = split_batch(first)
        content = b"".join(array.tobytes() for array in arrays_in(x if y is None else y))
        if len(set(self._world.share(short_digest(content)))) > 1:
            raise DataError(
                "The ranks get different batches from the data. Each must get all of them in one order, and "
                "takes its share itself: seed the loader alike on all ranks, and use no DistributedSampler."
            )


Feed = RowFeed | BatchFeed


def run_updates(stepper: Stepper, stream: Iterable[RankBatch]) -> Iterator[tuple[list[RankBatch], Score]]:
    """Trains, and yields each update's batches and all ranks' score on them. The last may have fewer."""
    group: list[RankBatch] = []
    score = Score()
    for batch in stream:
        latest = stepper.train(batch.x, batch.y)
        score = score + latest if group else latest
        group.append(batch)
        if not stepper.pending_batches:
            yield group, score
            group = []
    if group:
        stepper.flush()
        yield group, score


def rows_or_batches(data: Any, model: Module) -> Samples | Iterable[Any]:
    """Arrays become `Samples`. Any other iterable is taken as the user's own batches."""
    if isinstance(data, Samples):
        return prepared_for(model, data)
    if (tensors := _tensors_of(data)) is not None:
        data = split_batch(tensors)
    if _is_pair(data, model) or isinstance(data, Mapping) or _is_array(data):
        x, y = split_batch(data)
        if isinstance(x, tuple):
            x = _by_name(x, model)
        names_classes = _is_array(y) and y.dtype.kind in "OUS" and bool(getattr(model, "classes", None))
        return Samples(x, y, raw=names_classes or takes_raw_data(model))
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise DataError(f"The data is a {type(data).__name__}. Give {_FORMS}. `load_dataset` reads files.")
    if is_from_torch(data) and hasattr(data, "__getitem__") and not isinstance(data, Iterable):
        warn(
            f"Each item of the PyTorch {type(data).__name__} is taken as a whole batch. If its items are "
            "single rows, pass `DataLoader(data, batch_size=...)`."
        )
    batched: Iterable[Any] = data
    return batched


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def split_batch(batch: Any) -> tuple[Any, Target]:
    """The inputs and the target. Of a sequence, the last item is the target."""
    x: Any
    if isinstance(batch, Batch):
        return batch.inputs, batch.target
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        x, y = {name: item for name, item in batch.items() if name != key}, batch[key] if key else None
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        x, y = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    elif isinstance(batch, tuple | list) and batch:
        x, y = batch[0], None
    elif _is_array(batch):
        x, y = batch, None
    else:
        raise DataError(f"A batch of the data is a {type(batch).__name__}. Give {_FORMS}.")
    return _as_arrays(x), as_targets(y)


def _is_pair(data: Any, model: Module) -> bool:
    """Whether it is `(x, y)`, and not two batches, which are alike in form."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return False
    x, y = data
    if not has_several(y):
        return y is None or _is_array(y)
    if isinstance(x, tuple | list) and isinstance(y, tuple | list):
        return isinstance(model, ImportedModel) and len(x) == len(input_names(model)) > 1
    return not (isinstance(x, Mapping) and isinstance(y, Mapping) and x.keys() & y.keys())


def _tensors_of(data: Any) -> tuple[Array, ...] | None:
    """The arrays of a PyTorch `TensorDataset`, also after `random_split` or `+`."""
    # A subclass may change the items on their way out, so the class that fetches them decides.
    fetch = getattr(type(data), "__getitem__", None)
    kind = getattr(fetch, "__qualname__", "").partition(".")[0] if is_from_torch(fetch) else None
    if kind == "TensorDataset":
        return tuple(map(as_array, data.tensors))
    if kind == "Subset" and (whole := _tensors_of(data.dataset)):
        return tuple(array[np.asarray(data.indices, np.int64)] for array in whole)
    if kind == "ConcatDataset" and all(parts := [_tensors_of(part) or () for part in data.datasets]):
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    return None


def _by_name(arrays: tuple[Array, ...], model: Module) -> dict[str, Array]:
    names = input_names(model)
    if len(arrays) > len(names):
        raise DataError(f"The data has {len(arrays)} inputs, but the model takes {', '.join(names)}.")
    return dict(zip(names, arrays, strict=False))


def _as_arrays(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {name: as_array(item) for name, item in x.items()}
    # A DataLoader turns a tuple of inputs into a list.
    several = isinstance(x, tuple) or (isinstance(x, list) and all(map(_is_array, x)))
    return tuple(map(as_array, x)) if several else as_array(x)


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) or hasattr(item, "__array__") or hasattr(item, "__dlpack__")


def _length(source: Iterable[Any]) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
