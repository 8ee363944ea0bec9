"""Pooling. As in PyTorch, a tie for a window's maximum sends the gradient to its first element."""

from dataclasses import replace
from typing import Any

import numpy as np

from onward.ir import Node, TensorType, Value, constant, emit, full, op
from onward.ir.ops.gradients import average_pool_gradient, max_pool_gradient
from onward.ir.ops.indexing import iota
from onward.ir.ops.normalization import nonzero
from onward.ir.ops.window import pool_window
from onward.passes.autodiff.registry import composite, define


def _max_pool(g: Value, y: Value, x: Value, **attrs: Any) -> Value:
    return max_pool_gradient(g, x, y, pool_window(attrs, x, y))


def _average_pool(g: Value, y: Value, x: Value, **attrs: Any) -> Value:
    window = pool_window(attrs, x, y)
    return average_pool_gradient(g, window, bool(attrs["count_include_pad"]))


define("MaxPool", _max_pool)
define("AveragePool", _average_pool)


@composite("GlobalAveragePool")
def _global_average(node: Node, x: Value) -> Value:
    return x.mean(range(2, x.ndim), keepdims=True)


@composite("GlobalMaxPool")
def _global_max(node: Node, x: Value) -> Value:
    return op.MaxPool(x, kernel_shape=x.shape[2:])


def _power_slope(x: Value, p: int) -> Value:
    """The derivative of |x| ** p / p."""
    return x if p == 2 else op.Sign(x) * abs(x) ** (p - 1)


def _lp_pool(g: Value, y: Value, x: Value, *, p: int, **attrs: Any) -> Value:
    window = pool_window(attrs, x, y)
    # If all that a window reaches beyond the input counts as padding, a sum is `taps` times an average.
    window = replace(window, after=tuple(map(max, window.after, map(window.overhang, range(window.rank)))))
    shares = g * window.taps / nonzero(y ** (p - 1))
    return _power_slope(x, p) * average_pool_gradient(shares, window, count_padding=True)


define("LpPool", _lp_pool)
define("GlobalLpPool", lambda g, y, x, p: g * _power_slope(x / nonzero(y), p))


def _are_distinct(indices: Value) -> bool:
    """Whether the indices come from pooling windows that do not overlap."""
    pool = indices.made_by("MaxPool")
    if pool is None:
        return False
    window = pool_window(pool.attrs, pool.operands[0], indices)
    steps = zip(window.kernel, window.dilations, window.strides, strict=True)
    return all((taps - 1) * dilation < stride for taps, dilation, stride in steps)


def _max_unpool(g: Value, y: Value, x: Value, indices: Value, *_: Value, **attrs: Any) -> Value:
    gathered = g.reshape((g.size,)).take(indices)
    if _are_distinct(indices):
        return gathered
    # Of the elements that go to one place the last stays, and it alone has a gradient.
    order = iota([x.size])
    unwritten = full(TensorType(order.dtype, (g.size,)), -1)
    last = op.ScatterElements(unwritten, indices.reshape(order.shape), order, reduction="max")
    return gathered.masked(last.take(indices).equal(order.reshape(x.shape)))


define("MaxUnpool", _max_unpool)


def _max_roi_pool(g: Value, y: Value, x: Value, rois: Value, **attrs: Any) -> Value:
    """Pooling the pixels' ranks in their plane, from 1 up, finds each bin's winner. An empty bin gives 0."""
    batch, channels, height, width = x.shape
    pixels = height * width
    planes = x.reshape((batch, channels, pixels))
    _, order = emit("TopK", [planes, [pixels]], outputs=2)
    descending = constant(np.arange(pixels, 0, -1), np.float32).expand(planes.shape)
    ranks = op.ScatterElements(descending, order, descending, axis=2)
    winners = op.MaxRoiPool(ranks.reshape(x.shape), rois.astype(np.float32), **attrs).astype(np.int64)
    images = rois.slice(1, 0, 1).astype(np.int64).unsqueeze(2, 3)
    slots = (images * channels + np.arange(channels).reshape(-1, 1, 1)) * (pixels + 1) + winners
    zeros = full(TensorType(g.dtype, (batch * channels * (pixels + 1),)), 0)
    by_rank = op.ScatterElements(zeros, slots.reshape((g.size,)), g.reshape((g.size,)), reduction="add")
    by_rank = by_rank.reshape((batch, channels, pixels + 1))
    return op.GatherElements(by_rank, ranks.astype(np.int64), axis=2).reshape(x.shape)


define("MaxRoiPool", _max_roi_pool, None)
