"""Index arithmetic that importers, rules and lowerings share."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onward.ir.builder import op, own_op
from onward.ir.constants import ints_of
from onward.ir.types import INT64, Shape
from onward.ir.value import Value


def iota(shape: Sequence[int], first: int = 0) -> Value:
    """The position of each element in row-major order, counted from `first`."""
    return op.Range(first, first + math.prod(shape), 1).reshape(shape)


def positions_along(axis: int, shape: Shape) -> Value:
    """Each element's coordinate on `axis`, ready to broadcast against `shape`."""
    return iota([size if other == axis % len(shape) else 1 for other, size in enumerate(shape)])


def padded(x: Value, widths: Mapping[int, tuple[int, int]], fill: float | None = None) -> Value:
    """`x` with (before, after) more elements on the given axes: zeros, unless `fill` is given."""
    by_axis = {axis % x.ndim: pair for axis, pair in widths.items()}
    pads = [by_axis.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.ndim)]
    return op.Pad(x, pads, fill) if any(pads) else x


def resized(x: Value, axis: int, size: int) -> Value:
    """`x` cut off, or filled up with zeros, at the end of `axis`."""
    return x.slice(axis, 0, size) if size < x.shape[axis] else padded(x, {axis: (0, size - x.shape[axis])})


def flipped(x: Value, axis: int) -> Value:
    return x.slice(axis, -1, -x.shape[axis] - 1, -1)


def row_numbers(indices: Value, shape: Shape, batch_dims: int = 0) -> Value:
    """The rows that GatherND or ScatterND address, with the indexed axes of `shape` flattened into one."""
    sizes = shape[batch_dims : batch_dims + indices.shape[-1]]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    rows = (op.Mod(indices.astype(INT64), np.array(sizes)) * strides).sum(-1)
    batches = iota(shape[:batch_dims] + (1,) * (rows.ndim - batch_dims))
    return (rows + batches * math.prod(sizes)).reshape([rows.size])


def segment_sum(rows: Value, ids: Value, count: int) -> Value:
    """Row `i` of `count` is the sum of the rows whose id is `i`. The ids are int64, none negative."""
    return own_op("SegmentSum", (count, rows.shape[1]), rows, ids)


def along_axis(axis: Value, candidates: Sequence[int], ndim: int, build: Callable[[int], Value]) -> Value:
    """`build(axis)`. An axis that is known only at run time selects among the results for all candidates."""
    if axis.static:
        return build(ints_of(axis)[0] % ndim)
    chosen = op.Mod(axis.astype(INT64).reshape([]), ndim)
    result = build(candidates[0])
    for candidate in candidates[1:]:
        result = op.Where(chosen.equal(candidate), build(candidate), result)
    return result
