"""Ops that move elements without changing them."""

from collections.abc import Mapping, Sequence
from typing import Any

from onward.ir import Node, TensorType, Value, emit, full, ints_of, inverse_permutation, op
from onward.ir.ops.indexing import flipped, iota, padded, segment_sum
from onward.ir.schema import RESHAPES
from onward.ir.types import INT64, Shape
from onward.passes.autodiff.registry import Cotangents, define, joint

for _reshape in RESHAPES:
    define(_reshape, lambda g, y, x, *_, **attrs: g.reshape(x.shape))
define("Expand", lambda g, y, x, shape: g)
define("Transpose", lambda g, y, x, perm=None: op.Transpose(g, perm=perm and inverse_permutation(perm)))
define("Trilu", lambda g, y, x, *k, upper: op.Trilu(g, *k, upper=upper))
define("ReverseSequence", lambda g, y, x, lengths, **attrs: op.ReverseSequence(g, lengths, **attrs))
define("SpaceToDepth", lambda g, y, x, blocksize: op.DepthToSpace(g, blocksize=blocksize))


def _depth_to_space(g: Value, y: Value, x: Value, blocksize: int, mode: str) -> Value:
    batch, _, height, width = x.shape
    blocks = g.reshape([batch, y.shape[1], height, blocksize, width, blocksize])
    return blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).reshape(x.shape)


define("DepthToSpace", _depth_to_space)


@joint("Concat")
def _concat(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    axis = node.attrs["axis"]
    sizes = [x.shape[axis] for x in node.operands]
    return emit("Split", [incoming[0], sizes], {"axis": axis}, outputs=len(sizes))


@joint("Split")
def _split(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    parts = [full(y.type, 0) if g is None else g for y, g in zip(node.outputs, incoming, strict=True)]
    return [op.Concat(*parts, axis=node.attrs["axis"])]


def _tile(g: Value, y: Value, x: Value, repeats: Value) -> Value | None:
    if not y.size:
        return None
    for axis, size in enumerate(x.shape):
        if g.shape[axis] != size:
            g = g.reshape([*g.shape[:axis], g.shape[axis] // size, size, *g.shape[axis + 1 :]]).sum(axis)
    return g


define("Tile", _tile)


def unslice(g: Value, shape: Shape, taken: Mapping[int, range]) -> Value:
    """Puts `g` back among zeros of `shape`, at the positions that were taken from each axis."""
    widths = {}
    for axis, positions in taken.items():
        if positions.step < 0:
            g, positions = flipped(g, axis), positions[::-1]
        if positions.step > 1 and len(positions) > 1:
            spaced = padded(g.unsqueeze(axis + 1), {axis + 1: (0, positions.step - 1)})
            g = spaced.reshape([*g.shape[:axis], len(positions) * positions.step, *g.shape[axis + 1 :]])
        if g.shape[axis] > (room := shape[axis] - positions[0]):
            g = g.slice(axis, 0, room)
        widths[axis] = (positions[0], room - g.shape[axis])
    return padded(g, widths)


def _trace_sources(name: str, y: Value, x: Value, *operands: Value | None, **attrs: Any) -> Value:
    """Runs an op on the positions of `x`, counted from 1, to learn where each element of `y` came from."""
    return emit(name, [iota(x.shape, first=1), *operands], attrs, types=[TensorType(INT64, y.shape)])[0]


def _to_sources(g: Value, x: Value, sources: Value) -> Value:
    totals = segment_sum(g.reshape([g.size, 1]), sources.reshape([g.size]), x.size + 1)
    return totals.slice(0, 1, x.size + 1).reshape(x.shape)


def _slice(g: Value, y: Value, x: Value, *bounds: Value | None) -> Value | None:
    if not y.size:
        return None
    if not all(bound is None or bound.static for bound in bounds):
        return _to_sources(g, x, _trace_sources("Slice", y, x, *bounds))
    starts, _, axes, steps = (
        None if bound is None else ints_of(bound) for bound in (*bounds, None, None)[:4]
    )
    assert starts is not None
    taken = {}
    for start, axis, step in zip(starts, axes or range(len(starts)), steps or [1] * len(starts), strict=True):
        size = x.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        taken[axis % x.ndim] = range(first, first + step * y.shape[axis], step)
    return unslice(g, x.shape, taken)


define("Slice", _slice)


def _compress(g: Value, y: Value, x: Value, condition: Value, **attrs: int) -> Value | None:
    return _to_sources(g, x, _trace_sources("Compress", y, x, condition, **attrs)) if y.size else None


define("Compress", _compress)


def _center_crop_pad(g: Value, y: Value, x: Value, shape: Value, **_: Shape) -> Value:
    """Both cropping and padding leave the smaller half of the difference in front."""
    widths = {}
    for axis, (size, now) in enumerate(zip(x.shape, y.shape, strict=True)):
        before = int((size - now) / 2)
        widths[axis] = (before, size - now - before)
    return padded(g, widths)


define("CenterCropPad", _center_crop_pad)


def _pad_input(
    g: Value,
    y: Value,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value | None:
    if not x.size or not y.size:
        return None
    if mode == "constant":
        return emit("Pad", [g, pads * -1, None, axes], types=[x.type])[0]
    if pads.static and (axes is None or axes.static):
        widths = ints_of(pads)
        chosen = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints_of(axes)]
        borders = list(zip(chosen, widths, widths[len(chosen) :], strict=False))
        if all(0 <= width < x.shape[axis] for axis, *pair in borders for width in pair):
            for axis, before, after in borders:
                g = _fold_borders(g, axis, before, after, mode)
            return g
    return _to_sources(g, x, _trace_sources("Pad", y, x, pads, None, axes, mode=mode))


def _fold_borders(g: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Adds the two borders of an axis onto the elements that they repeat."""
    size = g.shape[axis] - before - after
    total = g.slice(axis, before, before + size) if before or after else g
    for is_leading, start, width in ((True, 0, before), (False, before + size, after)):
        if not width:
            continue
        border = g.slice(axis, start, start + width)
        if mode == "edge":
            border, first = border.sum(axis, keepdims=True), 0 if is_leading else size - 1
        elif mode == "reflect":
            border, first = flipped(border, axis), 1 if is_leading else size - 1 - width
        else:
            first = size - width if is_leading else 0
        total = total + padded(border, {axis: (first, size - first - border.shape[axis])})
    return total


def _pad_fill(
    g: Value, y: Value, x: Value, pads: Value, fill: Value, axes: Value | None = None, *, mode: str
) -> Value | None:
    if mode != "constant":
        return None
    is_border = emit("Pad", [full(x.type, 0), pads, 1, axes], types=[y.type])[0]
    return (g * is_border).sum().reshape(fill.shape)


define("Pad", _pad_input, None, _pad_fill)
