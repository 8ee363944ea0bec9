"""Random masks and numbers from explicit state, in standard ops that every provider has.

Each row of the global batch gets one well-mixed odd 32-bit number per update, and each element of each layer
has a fixed odd multiplier. The top bits of their product, which wraps around, decide the element. This is
multiply-shift hashing: the large tensor costs one integer product and one comparison.
Random numbers need more than such a mask does, so each of their elements is mixed in full.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from onward.ir.ops.indexing import iota
from onward.ir.types import INT32, Array, Shape
from onward.ir.value import Value, constant

# Odd numbers with irregular bits, so that no two likely triples of seed, update and row give one counter.
_SEED_STEP, _UPDATE_STEP, _ROW_STEP = 0x40A7B892E31B1A47, 0x6B2FB644ECCEEE15, 0x61C8864680B583EB
_SITE_STEP, _ELEMENT_STEP = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3
_ROUNDS = 3
# A broadcast over runs of this length is as fast as a multiplication without one.
_RUN = 512


class RandomKey(NamedTuple):
    """All that a random draw may depend on. The values are int64 scalars."""

    seed: Value
    update: Value
    first_row: Value  # of this batch, within the rows that one update sees
    site: int  # numbers the draws of one forward pass
    rows: int


def keep_mask(key: RandomKey, shape: Shape, drop: float, batch_axis: int | None = None) -> Value:
    """Booleans of `shape`, each false with probability `drop`."""
    before, rows, after = _around_rows(shape, key.rows, batch_axis)
    # The multipliers are an outer product, so that the graph stores two short vectors.
    runs = (math.prod(after[start:]) for start in reversed(range(len(after))))
    run = max(next((length for length in runs if length >= _RUN), math.prod(after)), 1)
    coarse = _multipliers(f"{key.site} coarse", (before, 1, math.prod(after) // run, 1))
    draws = _row_numbers(key, rows).reshape((rows, 1, 1)) * coarse * _multipliers(f"{key.site} fine", (run,))
    threshold = min(round(drop * 2**32) - 2**31, 2**31 - 1)
    return (draws > threshold).reshape(shape)


def random_bits(key: RandomKey, shape: Shape) -> Value:
    """int32 of `shape`, uniform over the whole range."""
    before, rows, after = _around_rows(shape, key.rows, None)
    start = _mixed(_row_counters(key, rows) + key.site * _SITE_STEP % 2**63).reshape((rows, 1))
    counter = start + iota((before, 1, math.prod(after)), first=1) * _ELEMENT_STEP
    return (_mixed(counter) / 2**32).astype(INT32).reshape(shape)


def _around_rows(shape: Shape, rows: int, batch_axis: int | None) -> tuple[int, int, Shape]:
    """The number of elements ahead of the batch axis, the rows, and the shape after them.

    The batch axis may hold several entries for each row, as [batch * heads, ...] does. If there is none, the
    whole tensor counts as the batch's first row.
    """
    axis = _likeliest_batch_axis(shape, rows) if batch_axis is None else batch_axis % len(shape)
    if axis is None or not rows or shape[axis] % rows:
        return 1, 1, shape
    return math.prod(shape[:axis]), rows, (shape[axis] // rows, *shape[axis + 1 :])


def _likeliest_batch_axis(shape: Shape, rows: int) -> int | None:
    holds_rows = bool(shape and rows) and shape[0] % rows == 0
    attention_weights = holds_rows and len(shape) == 3 and shape[1] == shape[2]
    if rows in shape[:2] and not attention_weights:
        return shape.index(rows)
    if holds_rows:
        return 0
    return shape.index(rows) if rows in shape else None


def _multipliers(label: str, shape: Shape) -> Array:
    # Unlike NumPy's generators, a hash gives the same bytes in every release.
    stream = hashlib.shake_128(label.encode()).digest(4 * math.prod(shape))
    return np.asarray(np.frombuffer(stream, "<i4") | 1, INT32).reshape(shape)


def _row_numbers(key: RandomKey, rows: int) -> Value:
    """The same for every layer, so that a step computes them once."""
    return (_mixed(_row_counters(key, rows)) / 2**32).astype(INT32) * 2 + 1


def _row_counters(key: RandomKey, rows: int) -> Value:
    row = key.first_row + constant(np.arange(rows, dtype=np.int64))
    return key.seed * _SEED_STEP + key.update * _UPDATE_STEP + (row + 1) * _ROW_STEP


def _mixed(counter: Value) -> Value:
    # Middle squares. Rounds of products and sums alone stay nearly linear, and the CUDA provider has no xor.
    x = counter
    for _ in range(_ROUNDS):
        x = x * x + counter
        x = x * 2**32 + x / 2**32  # swaps the halves
    return x * x + counter
