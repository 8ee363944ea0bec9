"""Ops that sample an image at coordinates. Each is a gather and a weighted sum, so it needs no rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onward.ir import Node, TensorType, Value, array_of, constant, full, op
from onward.ir.ops.normalization import per_channel
from onward.ir.ops.window import conv_window
from onward.passes.autodiff.registry import composite

_CUBIC = -0.75  # the coefficient of the cubic kernel that GridSample fixes
_WIDE = 8  # from this many channels on, it pays to put them last, so that an index copies a whole row


class _Taps(NamedTuple):
    """The pixels that interpolation reads along one axis, and their weights: both [taps, *places]."""

    pixels: Value
    weights: Value


def _taps(places: Value, mode: str) -> _Taps:
    if mode == "nearest":
        nearest = op.Round(places).unsqueeze(0)
        return _Taps(nearest.astype(np.int64), full(nearest.type, 1))
    floor = op.Floor(places)
    t = (places - floor).unsqueeze(0)
    if mode == "linear":
        weights = [1 - t, t]
    else:
        near = [((_CUBIC + 2) * s - (_CUBIC + 3)) * s * s + 1 for s in (t, 1 - t)]
        far = _CUBIC * t * (1 - t)
        weights = [far * (1 - t), *near, far * t]
    offsets = np.arange(len(weights)) - (len(weights) // 2 - 1)
    pixels = floor.astype(np.int64) + offsets.reshape(-1, *(1,) * places.ndim)
    return _Taps(pixels, op.Concat(*weights, axis=0))


def _padded(taps: _Taps, size: int, padding: str, align_corners: bool = False) -> _Taps:
    """Brings the taps into an axis of `size` pixels."""
    pixels, weights = taps
    if padding == "reflection":
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        pixels = op.Mod(pixels, period)
        return _Taps(op.Min(pixels, (period if align_corners else period - 1) - pixels), weights)
    inside = op.Clip(pixels, 0, size - 1)
    return _Taps(inside, weights.masked(inside.equal(pixels)) if padding == "zeros" else weights)


def _sample(x: Value, axes: Sequence[_Taps]) -> Value:
    """[batch, channels, *sizes] and taps [taps, batch, places] -> [batch, channels, places]"""
    _, batch, places = axes[0].pixels.shape
    rows = constant(np.arange(batch).reshape(1, batch, 1), np.int64)
    weights = constant(np.ones((1, 1, 1)), x.dtype)
    for size, taps in zip(x.shape[2:], axes, strict=True):
        combined = (rows.shape[0] * taps.pixels.shape[0], batch, places)
        rows = (rows.unsqueeze(1) * size + taps.pixels).reshape(combined)
        weights = (weights.unsqueeze(1) * taps.weights.astype(x.dtype)).reshape(combined)
    channels, pixels = x.shape[1], math.prod(x.shape[2:])
    if channels < _WIDE:
        planes = x.moveaxis(1, 0).reshape((channels, batch * pixels))
        picked = op.GatherElements(planes, rows.reshape((1, -1)).expand((channels, rows.size)), axis=1)
        return (picked.reshape((channels, *rows.shape)) * weights).sum(1).moveaxis(0, 1)
    table = x.moveaxis(1, -1).reshape((batch * pixels, channels))
    return (table.take(rows) * weights.unsqueeze(-1)).sum(0).mT


@composite("GridSample")
def _grid_sample(node: Node, x: Value, grid: Value) -> Value:
    align_corners, rank = bool(node.attrs["align_corners"]), x.ndim - 2
    points = grid.reshape((x.shape[0], math.prod(grid.shape[1:-1]), rank)).moveaxis(-1, 0)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = points.take(rank - 1 - axis) + 1
        places = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        taps = _taps(places, node.attrs["mode"])
        axes.append(_padded(taps, size, node.attrs["padding_mode"], align_corners))
    return _sample(x, axes).reshape(node.outputs[0].shape)


@composite("AffineGrid")
def _affine_grid(node: Node, theta: Value, size: Value) -> Value:
    y = node.outputs[0]
    rank = y.shape[-1]
    identity = np.eye(rank, rank + 1, dtype=np.float32)[None]
    base = array_of(op.AffineGrid(identity, [1, 1, *y.shape[1:-1]], **node.attrs)).reshape(-1, rank)
    homogeneous = constant(np.pad(base, ((0, 0), (0, 1)), constant_values=1), theta.dtype)
    return (homogeneous @ theta.mT).reshape(y.shape)


@composite("DeformConv")
def _deform_conv(
    node: Node, x: Value, w: Value, offset: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    y, group, fields = node.outputs[0], node.attrs["group"], node.attrs["offset_group"]
    window = conv_window(node.attrs, x, w, y)
    batch, channels = x.shape[:2]
    # The channels of one offset group count as one image.
    images, places = batch * fields, window.taps * window.positions
    offsets = offset.reshape((images, window.taps, window.rank, window.positions))
    taps = np.indices(window.kernel).reshape(window.rank, -1, 1)
    positions = np.indices(window.output).reshape(window.rank, 1, -1)
    axes = []
    for axis, size in enumerate(window.input):
        moved = offsets.take(axis, axis=2) + window.coordinates(axis)[taps[axis], positions[axis]]
        axes.append(_padded(_taps(moved.reshape((images, places)), "linear"), size, "zeros"))
    if mask is not None:
        axes[0] = _Taps(axes[0].pixels, axes[0].weights * mask.reshape((images, places)))
    patches = _sample(x.reshape((images, channels // fields, *window.input)), axes)
    depth = channels // group * window.taps
    product = w.reshape((group, -1, depth)) @ patches.reshape((batch, group, depth, window.positions))
    result = product.reshape(y.shape)
    return result if bias is None else result + per_channel(bias, result)


def _roi_taps(node: Node, start: Value, end: Value, bins: int, size: int) -> tuple[_Taps, Value]:
    """Along one axis: the taps [regions, bins, taps] of each bin, and their shares in its average."""
    extent = end - start
    if node.attrs["coordinate_transformation_mode"] != "half_pixel":
        extent = op.Max(extent, 1)
    width = extent / bins
    edges = start + width * np.arange(bins)[:, None]
    if most := node.attrs["sampling_ratio"]:
        count, numbers = constant(most, start.dtype), constant(np.arange(most), start.dtype)
    else:
        # The count depends on the data. Samples are then over half a pixel apart, so only so many can fall on
        # the image: they are numbered from just before it.
        count = op.Max(op.Ceil(width), 0)
        most = max(int(array_of(count).max(initial=0)), 1) if count.static else math.inf
        skipped = op.Max(op.Floor((-1 - edges) * count / op.Max(width, 0.5)) - 2, 0)
        numbers = skipped + np.arange(min(most, 2 * size + 8))
    divisor = op.Max(count, 1)
    places = edges + (op.Min(numbers, divisor - 1) + 0.5) * width / divisor
    pixels, weights = _padded(_taps(op.Clip(places, 0, size - 1), "linear"), size, "border")
    weights = weights.masked((places >= -1) & (places <= size) & (count > 0))
    shares = weights.masked(numbers < count) / divisor
    pixels, weights, shares = (
        v.moveaxis(0, -1).reshape((*places.shape[:2], -1)) for v in (pixels, weights, shares)
    )
    return _Taps(pixels, weights), shares


def _as_matrix(pixels: Value, shares: Value, size: int) -> Value:
    """[regions, bins, size]: how much of each pixel a bin takes."""
    zeros = full(TensorType(shares.dtype, (*pixels.shape[:2], size)), 0)
    return op.ScatterElements(zeros, pixels, shares, axis=2, reduction="add")


@composite("RoiAlign")
def _roi_align(node: Node, x: Value, rois: Value, images: Value) -> Value:
    """Pools the rows and then the columns. Stacking the images turns a region's image into a row offset."""
    batch, channels, height, width = x.shape
    regions, _, down, across = node.outputs[0].shape
    shift = 0.5 if node.attrs["coordinate_transformation_mode"] == "half_pixel" else 0
    corners = (rois * node.attrs["spatial_scale"] - shift).reshape((regions, 4, 1, 1))
    left, top, right, bottom = (corners.take(i, axis=1) for i in range(4))
    rows, row_shares = _roi_taps(node, top, bottom, down, height)
    columns, column_shares = _roi_taps(node, left, right, across, width)
    stacked = x.moveaxis(1, -1).reshape((batch * height, width * channels))
    row_numbers = images.reshape((regions, 1, 1)) * height + rows.pixels
    if node.attrs["mode"] == "avg":
        strips = _as_matrix(row_numbers, row_shares, batch * height) @ stacked
        strips = strips.reshape((regions, down, width, channels))
        return (_as_matrix(columns.pixels, column_shares, width).unsqueeze(1) @ strips).moveaxis(-1, 1)
    # The standard takes the largest weighted pixel, not the largest interpolated sample.
    strips = (stacked.take(row_numbers) * rows.weights.unsqueeze(-1)).max(2)
    strips = strips.reshape((regions, down, width, channels)).moveaxis(1, -1)
    column_numbers = columns.pixels + np.arange(regions).reshape(-1, 1, 1) * width
    picked = strips.reshape((regions * width, channels, down)).take(column_numbers)
    return (picked * columns.weights.unsqueeze(3, 4)).max(2).moveaxis(1, -1)
