"""Groups gradients into buckets, and builds the collectives that sum them over the ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from onward.ir import DType, TensorType, Value
from onward.ir.ops.collectives import bucket_sum, sparse_sum
from onward.ir.types import FLOAT32, FLOAT64

# With more buckets, less is left to send after the backward pass, but each one costs a cut and a message.
_BUCKETS = 8
_SMALLEST_BYTES, _LARGEST_BYTES = 1 << 18, 1 << 25
# Leaves a margin below float16's maximum of 65504 for the rounding of partial sums.
FLOAT16_LIMIT = 60_000.0

_Key = TypeVar("_Key")


def plan_buckets(types: Mapping[_Key, TensorType]) -> list[list[_Key]]:
    """Groups consecutive tensors. Only the weights' shapes matter, so all ranks get the same buckets."""
    sizes = {key: math.prod(type_.shape) * FLOAT32.itemsize for key, type_ in types.items()}
    full = min(max(sum(sizes.values()) // _BUCKETS, _SMALLEST_BYTES), _LARGEST_BYTES)
    buckets: list[list[_Key]] = []
    filled = full
    for key, size in sizes.items():
        if filled >= full:
            buckets.append([])
            filled = 0
        buckets[-1].append(key)
        filled += size
    return buckets


def dense_sums(values: Sequence[Value], wire: DType | None = None) -> list[Value]:
    """All-reduces the values. They are sent in the dtype `wire`, which by default loses nothing."""
    if wire is None:
        wire = FLOAT64 if any(value.dtype == FLOAT64 for value in values) else FLOAT32
    sums = bucket_sum([value.astype(wire) for value in values])
    return [total.astype(value.dtype) for total, value in zip(sums, values, strict=True)]


def top_k_sums(values: Sequence[Value], share: float) -> tuple[Sequence[Value], Sequence[Value]]:
    """Sums the largest `share` of each rank's entries. Also returns the entries that were not sent."""
    # Rounded first, as 0.07 * 100 is a little over 7.
    count = math.ceil(round(share * sum(value.size for value in values), 6))
    return sparse_sum(values, largest=max(count, 1))
