"""The offset tables through which a matmul reads views of its operands without a copy."""

import math

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS
from onward.backends.cpu.lowerings.matmul.kernel import Layout, Matrices
from onward.ir import Shape, Value
from onward.passes.fusion.loops.access import Access
from onward.passes.fusion.views import itself, origin_of


def matrices_of(x: Value, shape: Shape) -> tuple[Matrices, float]:
    """`x` broadcast to `shape`, as matrices in existing memory and a factor that is still to be applied."""
    data, access, factor = origin_of(x, ["Mul"])
    if not fits(data) or not is_contiguous(access, x.shape):
        data, access, factor = itself(x)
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
