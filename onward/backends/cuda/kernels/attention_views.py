"""Where the matrices of attention's heads lie in memory, and Triton code that finds their elements."""

import math
from typing import NamedTuple

from onward.ir import Shape, TensorType, Value, inverse_permutation, placeholder
from onward.ir.schema import BARRIER
from onward.passes.fusion.loops.access import Access, Run
from onward.passes.fusion.views import origin_of

_MAX_ELEMENTS = 2**31 - 1


class View(NamedTuple):
    """A batch of matrices within `data`. Strides count elements, and are 0 along a broadcast."""

    data: Value
    offset: int
    heads: tuple[Run, ...]
    row_stride: int
    column_stride: int
    permutation: Shape = ()  # for a result, the transpose that turns `data` into the matrices

    def function(self, name: str) -> str:
        """With literal strides, Triton can prove the alignment that wide loads need."""
        terms, inner = ["head * 0", str(self.offset)], 1
        for size, stride in reversed(self.heads):
            terms += [f"head // {inner} % {size} * {stride}"] * bool(stride)
            inner *= size
        terms += [f"rows * {self.row_stride}"] * bool(self.row_stride)
        terms += [f"columns * {self.column_stride}"] * bool(self.column_stride)
        return f"@triton.jit\ndef {name}_at(head, rows, columns):\n    return {' + '.join(terms)}\n\n\n"

    def of_result(self, data: Value) -> Value:
        return data.transpose(self.permutation)


def view_of(x: Value) -> View:
    """Reads through views if that leaves the rows or the columns contiguous. Otherwise a loop copies `x`."""
    data, access, _ = origin_of(x, [BARRIER])
    view = _view(data, access, x.shape) if data.size <= _MAX_ELEMENTS else None
    return view if view and 1 in (view.row_stride, view.column_stride) else broadcast_view(x, x.shape)


def broadcast_view(x: Value, shape: Shape) -> View:
    view = _view(x, Access.dense(x.size).broadcast(x.shape, shape), shape)
    assert view is not None
    return view


def result_view(type_: TensorType, like: View) -> View:
    """A layout that the projections around attention can take as it is. `data` is a placeholder.

    That is [..., tokens, heads, size], or with the tokens first if `like` has them so.
    """
    *batch, tokens, size = range(len(type_.shape))
    tokens_first = all(like.row_stride > run.stride for run in like.heads)
    before = 0 if tokens_first else len(batch) - (len(batch) > 1)
    order = (*batch[:before], tokens, *batch[before:], size)
    stored, back = tuple(type_.shape[axis] for axis in order), tuple(inverse_permutation(order))
    access = Access.dense(math.prod(stored)).transposed(stored, back)
    view = _view(placeholder(TensorType(type_.dtype, stored)), access, type_.shape)
    assert view is not None
    return view._replace(permutation=back)


def _view(data: Value, access: Access | None, shape: Shape) -> View | None:
    axes = None if access is None else access.by_axis(shape)
    if access is None or axes is None or any(len(runs) > 1 for runs in axes[-2:]):
        return None
    heads = Access.of(run for runs in axes[:-2] for run in runs).runs
    row_stride, column_stride = (runs[0].stride if runs else 0 for runs in axes[-2:])
    return View(data, access.offset, heads, row_stride, column_stride)
