"""Gathering and scattering. Gradients of repeated indices add up, but never by ScatterND, which races."""

import math
from collections.abc import Sequence

import numpy as np

from onward.errors import UnsupportedError
from onward.ir import Node, Shape, Value, array_of, full, op
from onward.ir.ops.indexing import padded, row_numbers, segment_sum
from onward.ir.types import FLOAT32, FLOAT64, INT64
from onward.passes.autodiff.masking import gated
from onward.passes.autodiff.registry import Cotangents, define, joint
from onward.passes.autodiff.rules.movement import unslice


def ungather(g: Value, indices: Value, shape: Shape, axis: int) -> Value:
    """The gradient of `x.take(indices, axis)` for an `x` of `shape`."""
    axis %= len(shape)
    size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    ids = op.Mod(indices.astype(INT64).reshape([indices.size]), size)
    g = g.reshape([*before, ids.size, *after])
    placed = _without_sums(g, array_of(indices).ravel() % size, shape, axis) if indices.static else None
    if placed is not None:
        return placed
    rows = g.moveaxis(axis, 0).reshape([ids.size, math.prod(before + after)])
    return segment_sum(rows, ids, size).reshape([size, *before, *after]).moveaxis(0, axis)


def _without_sums(g: Value, ids: np.ndarray, shape: Shape, axis: int) -> Value | None:
    """With constant indices that never repeat, nothing adds up, and the gradient only rearranges `g`."""
    if np.unique(ids).size < ids.size:
        return None
    step = int(ids[1] - ids[0]) if ids.size > 1 else 1
    if (np.diff(ids) == step).all():
        return unslice(g, shape, {axis: range(int(ids[0]), int(ids[-1]) + step, step)})
    sources = np.full(shape[axis], ids.size)
    sources[ids] = np.arange(ids.size)
    return padded(g, {axis: (0, int(ids.size < shape[axis]))}).take(sources, axis)


def _gather_nd(g: Value, y: Value, x: Value, indices: Value, batch_dims: int) -> Value | None:
    if not y.size:
        return None
    indexed = batch_dims + indices.shape[-1]
    table = (math.prod(x.shape[:indexed]), math.prod(x.shape[indexed:]))
    return ungather(g, row_numbers(indices, x.shape, batch_dims), table, 0).reshape(x.shape)


def _scatter_add(like: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Zeros of the type of `like`, with `updates` added in. ORT adds in no type narrower than float32."""
    dtype = FLOAT64 if like.dtype == FLOAT64 else FLOAT32
    zeros = full(like.type._replace(dtype=dtype), 0)
    sums = op.ScatterElements(zeros, indices, updates.astype(dtype), axis=axis, reduction="add")
    return sums.astype(like.dtype)


define("Gather", lambda g, y, x, indices, axis: ungather(g, indices, x.shape, axis) if y.size else None)
define("onward.SegmentSum", lambda g, y, rows, ids: g.take(ids))
define("GatherND", _gather_nd)
define("GatherElements", lambda g, y, x, indices, axis: _scatter_add(x, indices, g, axis))


@joint("TopK")
def _top_k(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    zeros = full(node.operands[0].type, 0)
    return [op.ScatterElements(zeros, node.outputs[1], incoming[0], axis=node.attrs["axis"])]


@joint("ScatterElements")
def _scatter_elements(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    (g,), (y,), (x, indices, updates) = incoming, node.outputs, node.operands
    axis, reduction = node.attrs["axis"], node.attrs["reduction"]
    assert g is not None

    def at_updates(value: Value) -> Value:
        return op.GatherElements(value, indices, axis=axis)

    if reduction == "none":
        return [op.ScatterElements(g, indices, full(updates.type, 0), axis=axis), None, at_updates(g)]
    if reduction == "add":
        return [g, None, at_updates(g)]
    if reduction == "mul":  # each factor gets the product of the others, also where it is zero
        is_zero = updates.equal(0).astype(x.dtype)
        nonzero, zeros = updates + is_zero, _scatter_add(x, indices, is_zero, axis)
        scaled = g * op.ScatterElements(full(x.type, 1), indices, nonzero, axis=axis, reduction="mul")
        to_updates = (at_updates(scaled * x) / nonzero).masked(at_updates(zeros).equal(is_zero))
        return [scaled.masked(zeros.equal(0)), None, to_updates]
    kept, wins = x.equal(y), updates.equal(at_updates(y))  # ties share evenly
    share = g / (kept.astype(x.dtype) + _scatter_add(x, indices, wins.astype(x.dtype), axis))
    return [gated(share, kept), None, gated(at_updates(share), wins)]


@joint("ScatterND")
def _scatter_nd(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    if node.attrs["reduction"] != "none":  # reading a file turns these into ScatterElements
        raise UnsupportedError("ScatterND with a reduction races on repeated indices; use ScatterElements")
    (g,), (_, indices, updates) = incoming, node.operands
    return [op.ScatterND(g, indices, full(updates.type, 0)), None, op.GatherND(g, indices)]
