"""Looks through transposes, slices and other views, so that a matmul reads its operands without a copy."""

import math
from typing import NamedTuple

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS
from onward.backends.cpu.lowerings.matmul.kernel import Layout, Matrices
from onward.ir import Shape, Value, scalar_of
from onward.ir.schema import RESHAPES
from onward.passes.fusion.gemm import is_moderate
from onward.passes.fusion.loops.access import Access, output_views


class _Origin(NamedTuple):
    """A value, described as the elements of `data` at `access`, times `factor`."""

    data: Value
    access: Access
    factor: float = 1


def matrices_of(x: Value, shape: Shape) -> tuple[Matrices, float]:
    """`x` broadcast to `shape`, as matrices in existing memory and a factor that is still to be applied."""
    data, access, factor = _origin_of(x)
    if not fits(data) or not is_contiguous(access, x.shape):
        data, access, factor = _itself(x)
    return Matrices(data, layout_of(access.broadcast(x.shape, shape), shape)), factor


def fits(x: Value) -> bool:
    """Whether the kernel's tables can address it."""
    return all(size > 0 for size in x.shape) and x.size < MAX_ELEMENTS


def is_contiguous(access: Access, shape: Shape) -> bool:
    """Whether the rows or the columns are contiguous in memory, so that the kernel can move whole vectors."""
    axes = access.by_axis(shape)
    return axes is not None and any(not runs or runs[-1].stride == 1 for runs in axes[-2:])


def layout_of(access: Access | None, shape: Shape) -> Layout:
    """The offset tables of a batch of matrices in the last two axes of `shape`."""
    assert access is not None
    axes = access.by_axis(shape)
    assert axes is not None
    *batch, rows, columns = axes
    return Layout.of([run for runs in batch for run in runs], rows, columns, access.offset)


def dense_layout(stored: Shape, shape: Shape) -> Layout:
    """The layout of a dense tensor of shape `stored`, broadcast to `shape`."""
    return layout_of(Access.dense(math.prod(stored)).broadcast(stored, shape), shape)


def _itself(x: Value) -> _Origin:
    return _Origin(x, Access.dense(x.size))


def _origin_of(y: Value) -> _Origin:
    """The earliest value of which `y` is a strided view, up to a constant factor."""
    node = y.made_by("Expand", "Gather", "Mul", "Slice", "Split", "Transpose", *RESHAPES)
    if node is None or y.static or not all(operand.static for operand in node.operands[1:]):
        return _itself(y)
    x = node.operands[0]
    if min(x.shape, default=1) < 1:
        return _itself(y)
    views = output_views(node)
    for data, access, factor in (_origin_of(x), _itself(x)):
        if node.op == "Mul" and (scale := scalar_of(node.operands[1])) and is_moderate(factor * scale):
            return _Origin(data, access, factor * scale)
        found = access if node.op in RESHAPES else views[node.outputs.index(y)](access) if views else None
        if found is not None and found.by_axis(y.shape) is not None:
            return _Origin(data, found, factor)
    return _itself(y)
