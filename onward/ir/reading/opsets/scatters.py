"""Gathers and scatters, in forms that ONNX Runtime runs correctly and that have gradient rules."""

import math
from collections.abc import Sequence

import numpy as np

from onward.ir.builder import op
from onward.ir.constants import array_of
from onward.ir.ops.indexing import positions_along, row_numbers, segment_sum
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import INT64
from onward.ir.value import Value, constant, full


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    if reduction != "mean":
        return op.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    total = _scatter(x, indices, updates, axis, "add")
    count = _scatter(full(x.type, 1), indices, full(updates.type, 1), axis, "add")
    return total / count if x.is_float else (total - op.Mod(total, count)) / count


@importer("Scatter", "ScatterElements")
def _scatter_elements(source: SourceNode, x: Value, indices: Value, updates: Value) -> Value:
    return _scatter(x, indices, updates, source.attrs["axis"], source.attrs.get("reduction", "none"))


@importer("ScatterND")
def _scatter_nd(source: SourceNode, x: Value, indices: Value, updates: Value) -> Value:
    """ORT's threads race on repeated indices here, so a reduction goes another way."""
    reduction = source.attrs.get("reduction", "none")
    if reduction == "none":
        return op.ScatterND(x, indices.astype(INT64), updates)
    count, width = (math.prod(part) for part in (x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]))
    ids = row_numbers(indices, x.shape)
    rows = updates.reshape([ids.size, width])
    if reduction == "add" and x.is_float and rows.size:
        return x + segment_sum(rows, ids, count).reshape(x.shape)
    spread = ids.unsqueeze(1).expand(rows.shape)
    return _scatter(x.reshape([count, width]), spread, rows, 0, reduction).reshape(x.shape)


@importer("GatherND")
def _gather_nd(source: SourceNode, x: Value, indices: Value) -> Sequence[Value]:
    return source.emit([x, indices.astype(INT64)], source.attrs)


@importer("TensorScatter")
def _tensor_scatter(source: SourceNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = source.attrs["axis"]
    positions = positions_along(axis, update.shape)
    if starts is not None:
        positions = positions + starts.reshape([starts.size] + [1] * (update.ndim - 1))
    if source.attrs["mode"] == "circular":
        positions = op.Mod(positions, cache.shape[axis])
    return op.ScatterElements(cache, positions.expand(update.shape), update, axis=axis)


@importer("Compress")
def _compress(source: SourceNode, x: Value, condition: Value) -> Value | None:
    """With a known condition the shape of the result is known too."""
    axis = source.attrs.get("axis")
    if not condition.static:
        return None
    kept = np.flatnonzero(array_of(condition))
    return x.reshape([x.size]).take(kept) if axis is None else x.take(kept, axis)


@importer("NonZero")
def _non_zero(source: SourceNode, x: Value) -> Value | None:
    return constant(np.argwhere(array_of(x)).T, INT64) if x.static else None
