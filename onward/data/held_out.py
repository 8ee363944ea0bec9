"""Remembers which rows `--val-split` held out, and finds them again in a copy of the data."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.data.samples import Batch, Samples
from onward.ir import Array

_PROBES = 64
_BATCH_BYTES = 1 << 23


@dataclass(frozen=True)
class Split:
    """Fingerprints of the rows as the reader prepared them, so the file's name and format do not matter."""

    rows: int
    # For a copy in the same order, whose numbers may be rounded or whose images may be recompressed:
    held: str  # a bit for each row, in base64
    probes: tuple[tuple[float, ...], ...]  # summaries of evenly spaced rows
    # For an exact copy in any order:
    held_by_hash: str  # the same bits, in the order of the rows' hashes
    digest: int
    # For data that overlaps:
    trained: tuple[int, ...]  # the smallest hashes of the training rows

    @classmethod
    def of(cls, samples: Samples, held: Array) -> "Split":
        """`held` is true for each held-out row."""
        hashes = _hashes(samples)
        return cls(
            len(samples),
            _packed(held),
            tuple(map(tuple, _probes(samples).tolist())),
            _packed(held[np.argsort(hashes, kind="stable")]),
            _digest(hashes),
            tuple(np.unique(hashes[~held])[:_PROBES].tolist()),
        )

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Split":
        rows, probes = int(fields["rows"]), tuple((float(x), float(y)) for x, y in fields["probes"])
        bits = [_unpacked(fields[key]) for key in ("held", "held_by_hash")]
        whole = all(len(each) >= rows and each[:rows].any() for each in bits)
        if rows < 2 or len(probes) != min(rows, _PROBES) or not whole:
            raise ValueError("the held-out rows")
        trained = tuple(int(np.uint32(number)) for number in fields["trained"])
        return cls(rows, fields["held"], probes, fields["held_by_hash"], int(fields["digest"]), trained)

    def unseen(self, samples: Samples) -> Array | None:
        """Marks the rows that were not trained on, or returns None if `samples` start with other data."""
        if len(samples) < self.rows:
            return None
        known, unseen = samples.head(self.rows), np.ones(len(samples), bool)
        if self._in_order(known):
            unseen[: self.rows] = _unpacked(self.held)[: self.rows]
        elif _digest(hashes := _hashes(known)) == self.digest:
            unseen[np.argsort(hashes, kind="stable")] = _unpacked(self.held_by_hash)[: self.rows]
        else:
            return None
        return unseen

    def overlaps(self, samples: Samples) -> bool:
        """Whether `samples` hold over half of the training rows."""
        return bool(2 * np.isin(self.trained, _hashes(samples)).sum() > len(self.trained))

    def _in_order(self, samples: Samples) -> bool:
        stored = np.array(self.probes)
        spread = np.median(np.abs(stored - np.median(stored, axis=0)), axis=0)
        close = np.abs(_probes(samples) - stored) <= 0.05 * spread + 1e-6
        return bool(close.all(axis=1).mean() >= 0.95)


def _probes(samples: Samples) -> Array:
    """For some rows, a weighted mean of the inputs and one of the target."""
    rows = np.linspace(0, len(samples) - 1, min(len(samples), _PROBES)).astype(np.int64)
    batch = samples.take(rows)
    parts = (_as_matrix(arrays).astype(np.float64) for arrays in (_inputs(batch), [_target(batch)]))
    return np.stack([part @ np.linspace(1, 2, part.shape[1]) / part.shape[1] for part in parts], axis=1)


def _hashes(samples: Samples) -> Array:
    step = 1 + _BATCH_BYTES // _as_matrix(_inputs(samples.take([0]))).nbytes
    taken = (
        samples.take(range(len(samples))[start : start + step]) for start in range(0, len(samples), step)
    )
    rows = (row for batch in taken for row in _as_matrix([*_inputs(batch), _target(batch)]))
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(samples))


def _inputs(batch: Batch) -> list[Array]:
    return [batch.inputs[name] for name in sorted(batch.inputs)]


def _target(batch: Batch) -> Array:
    return np.zeros(len(batch)) if batch.target is None else batch.target


def _as_matrix(arrays: Iterable[Array]) -> Array:
    """Concatenates the arrays into rows of finite float32 numbers. Text is replaced by its hash."""
    text_hash = np.vectorize(lambda text: zlib.crc32(text.encode()) / 2**32, otypes=[float])
    flat = [(text_hash(a) if a.dtype.kind == "U" else a).reshape(len(a), -1) for a in arrays]
    joined = np.ascontiguousarray(np.concatenate(flat, axis=1, dtype=np.float32))
    return np.nan_to_num(joined, copy=False)


def _digest(hashes: Array) -> int:
    return zlib.crc32(np.sort(hashes).tobytes())


def _packed(bits: Array) -> str:
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def _unpacked(text: str) -> Array:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)).astype(bool)
