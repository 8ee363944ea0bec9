"""Moves transposes down the graph until they cancel or a matmul absorbs them.

Lowerings wrap their work in transposes to the layout that suits them. After this pass the ops between two
such lowerings run in that layout too, and no data moves between them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onward.ir import Graph, Node, Shape, Value, constant, emit, ints_of, inverse_permutation, op
from onward.ir.schema import BARRIER, ELEMENTWISE, REDUCTIONS, RESHAPES

_Result = Value | Sequence[Value] | None


def sink_transposes(graph: Graph) -> Graph:
    """Afterwards, no transpose feeds an op that could work on the untransposed tensor instead."""

    def sink(node: Node, inputs: list[Value | None]) -> _Result:
        if node.op == "Transpose":
            assert inputs[0] is not None
            return transposed(inputs[0], _permutation(node))
        if node.op not in _SINKS or not any(x is not None and x.made_by("Transpose") for x in inputs):
            return None
        return _SINKS[node.op](node, *inputs) if all(y.size for y in node.outputs) else None

    return graph.rewrite(sink).map_bodies(sink_transposes)


def split_transpose(x: Value) -> tuple[Value, Shape]:
    """Splits `x` into a value and the permutation applied to it, which may be the identity."""
    node = x.made_by("Transpose")
    return (node.operands[0], _permutation(node)) if node else (x, tuple(range(x.ndim)))


def is_column_major(x: Value) -> bool:
    """Whether `x` is a transpose whose matrices are column-major in memory."""
    return x.ndim > 1 and split_transpose(x)[1][-2] == x.ndim - 1


def moves_data(shape: Shape, permutation: Shape) -> bool:
    order = [axis for axis in permutation if shape[axis] != 1]
    return order != sorted(order)


def _permutation(node: Node) -> Shape:
    return tuple(node.attrs.get("perm") or reversed(range(node.outputs[0].ndim)))


def transposed(x: Value, permutation: Sequence[int]) -> Value:
    base, earlier = split_transpose(x)
    combined = [earlier[axis] for axis in permutation]
    if expand := base.made_by("Expand"):
        small = _at_rank(expand.operands[0], base.ndim)
        return transposed(small, combined).expand([base.shape[axis] for axis in combined])
    return base.transpose(combined)


def _at_rank(x: Value, rank: int) -> Value:
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def _is_batch_last(permutation: Shape) -> bool:
    return len(permutation) > 2 and permutation == (len(permutation) - 1, *range(len(permutation) - 1))


def _is_channels_last(permutation: Shape) -> bool:
    """Needs four axes or more, because with three any transposed matrix would count."""
    last = len(permutation) - 1
    return last > 2 and permutation == (0, last, *range(1, last))


def _follows_a_buffer(x: Value) -> bool:
    """Whether `x` is a graph input or a constant, or an element-wise function of one."""
    while x.node is not None and x.node.op in ELEMENTWISE:
        x = max(x.node.operands, key=lambda operand: operand.size)
    return x.node is None


def _shared_layout(operands: Sequence[Value], rank: int) -> Shape | None:
    """The layout to compute in. If the operands disagree, a convolution's layout wins."""
    layouts = {split_transpose(x)[1] for x in operands if x.ndim == rank}
    if len(layouts) > 1 or any(x.ndim != rank for x in operands):
        # A weight's gradient looks channels-last too, but must take the layout of the weight's buffer.
        channels_last = () if any(map(_follows_a_buffer, operands)) else filter(_is_channels_last, layouts)
        return next(iter([*filter(_is_batch_last, layouts), *channels_last]), None)
    return next((layout for layout in layouts if layout != tuple(range(rank))), None)


def _elementwise(node: Node, *inputs: Value | None) -> _Result:
    rank = node.outputs[0].ndim
    varying = [x for x in inputs if x is not None and not x.static]
    largest = max((x.size for x in varying), default=0)
    layout = _shared_layout([x for x in varying if x.size == largest], rank)
    if layout is None:
        return None
    back = inverse_permutation(layout)
    operands = [x if x is None or not x.ndim else transposed(_at_rank(x, rank), back) for x in inputs]
    return emit(node.op, operands, node.attrs)[0].transpose(layout)


def _reduction(node: Node, x: Value, axes: Value | None = None) -> _Result:
    base, layout = split_transpose(x)
    if axes is not None and not (axes.static and axes.size):
        return None
    reduced = sorted(range(x.ndim) if axes is None else (layout[axis] for axis in ints_of(axes)))
    y = op[node.op](base, reduced, keepdims=node.attrs["keepdims"])
    if node.attrs["keepdims"]:
        return y.transpose(layout)
    return y.transpose([axis - sum(r < axis for r in reduced) for axis in layout if axis not in reduced])


def _reshape(node: Node, x: Value, *_: Value) -> _Result:
    """The transpose can move past a reshape if the axes that are merged are adjacent in memory."""
    base, layout = split_transpose(x)
    shape = node.outputs[0].shape
    stored = [axis for axis in range(base.ndim) if base.shape[axis] != 1]
    if not moves_data(base.shape, layout):
        return base.reshape(shape)
    sources = [stored.index(axis) for axis in layout if base.shape[axis] != 1]
    groups = _matching_runs([size for size in x.shape if size != 1], shape)
    if any(sources[i + 1] != sources[i] + 1 for old, _ in groups for i in old[:-1]):
        return None
    order = [axis for _, new in sorted(groups, key=lambda group: sources[group[0][0]]) for axis in new]
    return base.reshape([shape[axis] for axis in order]).transpose(inverse_permutation(order))


def _matching_runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    """Cuts two shapes of one size into the shortest runs of axes with equal products. `old` has no ones."""
    runs = []
    i = j = 0
    while i < len(old):
        k, m = i + 1, j + 1
        while (left := math.prod(old[i:k])) != (right := math.prod(new[j:m])):
            k, m = (k + 1, m) if left < right else (k, m + 1)
        while m < len(new) and new[m] == 1:
            m += 1
        runs.append((range(i, k), range(j, m)))
        i, j = k, m
    return runs


def _concat(node: Node, *parts: Value) -> _Result:
    layout = _shared_layout([x for x in parts if not x.static], parts[0].ndim)
    if layout is None:
        return None
    operands = [transposed(x, inverse_permutation(layout)) for x in parts]
    return op.Concat(*operands, axis=layout[node.attrs["axis"]]).transpose(layout)


def _along_axis(node: Node, x: Value, *rest: Value) -> _Result:
    """Split, and Gather with a list of indices. On a last axis of pixels they would copy single elements."""
    base, layout = split_transpose(x)
    axis = layout[node.attrs["axis"]]
    splits_channels = node.op == "Split" and _is_channels_last(layout)
    if axis == x.ndim - 1 and not splits_channels:
        return None
    if node.outputs[0].ndim != x.ndim or not all(other.static for other in rest):
        return None
    outputs = emit(node.op, [base, *rest], {**node.attrs, "axis": axis}, outputs=len(node.outputs))
    return [y.transpose(layout) for y in outputs]


def _over_axes(node: Node, x: Value, *rest: Value | None) -> _Result:
    """Slice and Pad, whose fourth input names the axes."""
    base, layout = split_transpose(x)
    first, second, axes, *steps = (*rest, None, None)[: max(len(rest), 3)]
    if first is None or not all(other is None or other.static for other in rest):
        return None
    named = ints_of(axes) if axes is not None else range(x.ndim if node.op == "Pad" else first.size)
    moved = constant([layout[axis] for axis in named], first.dtype if node.op == "Slice" else np.int64)
    return emit(node.op, [base, first, second, moved, *steps], node.attrs)[0].transpose(layout)


def _mark(node: Node, x: Value) -> _Result:
    base, layout = split_transpose(x)
    return emit(BARRIER, [base], types=[base.type])[0].transpose(layout)


_SINKS: dict[str, Callable[..., _Result]] = dict.fromkeys(ELEMENTWISE, _elementwise)
_SINKS |= {
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Gather", "Split"), _along_axis),
    **dict.fromkeys(("Pad", "Slice"), _over_axes),
}
_SINKS["Concat"], _SINKS[BARRIER] = _concat, _mark
