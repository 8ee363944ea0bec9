"""Pooling and its gradients by im2col."""

import math

import numpy as np

from onward.backends.backend import Backend
from onward.backends.portable.im2col import batch_first, batch_last, fold, readers_of, sum_picks, unfold
from onward.backends.portable.registry import lowering
from onward.ir import Array, Node, Value, Window, constant, op
from onward.ir.ops.window import pool_window

# Up to this many taps, a matmul with a triangular matrix finds first maxima faster than ArgMax does.
_FEW_TAPS = 32


def _per_window(y: Value) -> Value:
    """[batch, channels, *output] -> [channels, 1, positions * batch], to broadcast over the taps."""
    return batch_last(y).reshape((y.shape[1], 1, y.shape[0] * math.prod(y.shape[2:])))


@lowering("MaxPool")
def _max_pool(backend: Backend, node: Node, x: Value) -> Value | None:
    y = node.outputs[0]
    if len(node.outputs) > 1 or not x.is_float:
        return None
    windows = unfold(batch_last(x), pool_window(node.attrs, x, y), -math.inf)
    return batch_first(windows.max(1), y.shape)


@lowering("onward.MaxPoolGradient")
def _max_pool_gradient(backend: Backend, node: Node, g: Value, x: Value, y: Value) -> Value:
    window: Window = node.attrs["window"]
    windows = unfold(batch_last(x), window, -math.inf)
    if window.taps <= _FEW_TAPS:
        maxima = windows.equal(_per_window(y)).astype(g.dtype)
        minus_earlier = np.eye(window.taps) - np.tri(window.taps, k=-1)
        first = op.Relu(constant(minus_earlier, g.dtype) @ maxima)
    else:
        first = op.ArgMax(windows, axis=1).equal(np.arange(window.taps)[:, None]).astype(g.dtype)
    return batch_first(fold(first * _per_window(g), window, g.shape[0]), x.shape)


def average_shares(window: Window, count_padding: bool) -> Array:
    """[positions, 1]: one over the number of elements that each window averages."""
    counts: Array = np.ones(())
    for axis, size in enumerate(window.input):
        low, high = (-window.before[axis], size + window.after[axis]) if count_padding else (0, size)
        read = window.coordinates(axis)
        counts = np.multiply.outer(counts, ((read >= low) & (read < high)).sum(0))
    shares = 1 / np.maximum(counts, 1).reshape(-1, 1)
    return shares[:1] if (shares == shares[0]).all() else shares


@lowering("AveragePool")
def _average_pool(backend: Backend, node: Node, x: Value) -> Value:
    y = node.outputs[0]
    window = pool_window(node.attrs, x, y)
    sums = sum_picks(batch_last(x), window.sources())
    return batch_first(sums * average_shares(window, node.attrs["count_include_pad"]), y.shape)


@lowering("onward.AveragePoolGradient")
def _average_pool_gradient(backend: Backend, node: Node, g: Value) -> Value:
    window: Window = node.attrs["window"]
    entries = readers_of(window.sources().ravel(), window.pixels)
    positions = np.where(entries < 0, entries, entries % window.positions)
    shared = batch_last(g) * average_shares(window, node.attrs["count_padding"])
    return batch_first(sum_picks(shared, positions), node.outputs[0].shape)
