"""Rewrites what ONNX Runtime's CUDA kernels would refuse or get wrong.

This runs on each segment just before its session opens, so it also sees users' nodes, a frozen part, and the
nodes that order in-place writes. A replacement depends on all operands of its node, which keeps that order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onward.errors import OutOfMemoryError, UnsupportedError
from onward.ir import Graph, Node, TensorType, Value, constant, emit, op, replay
from onward.ir.ops.indexing import iota
from onward.ir.ops.kernel import KERNEL
from onward.ir.ops.window import PADDING, pool_window
from onward.ir.schema import VIEWS
from onward.ir.types import FLOAT64, INT64, UNKNOWN

_MAX_CONCAT_INPUTS = 32  # while a CUDA graph is captured
_MAX_ELEMENTS = 2**31 - 1
# Generated kernels have 64-bit offsets where they need them, and the others index nothing.
_ANY_SIZE = VIEWS | {KERNEL, "Shape"}
_BLOCK = 256  # threads

_Outputs = Value | Sequence[Value] | None


def avoid_kernel_faults(graph: Graph) -> Graph:
    """Before: ops that ONNX Runtime has. After: the same results, from nodes that are safe on CUDA."""

    def rewrite(node: Node, inputs: list[Value | None]) -> _Outputs:
        if node.op not in _ANY_SIZE:
            _require_int32_positions(node)
        return _WORKAROUNDS[node.op](node, *inputs) if node.op in _WORKAROUNDS else None

    return graph.rewrite(rewrite).rewrite(_with_spare_rows).map_bodies(avoid_kernel_faults)


def _require_int32_positions(node: Node) -> None:
    for value in (*node.operands, *node.outputs):
        if value.size > _MAX_ELEMENTS:
            raise OutOfMemoryError(
                f"{node.op} in {node.scope or 'the model'} works on {value.type}, but ONNX Runtime's CUDA "
                "kernels reach fewer than 2^31 elements. Use a smaller batch, with --accumulate."
            )


def _concat(node: Node, *parts: Value) -> Value | None:
    if len(parts) <= _MAX_CONCAT_INPUTS:
        return None
    while len(parts) > 1:
        groups = (parts[i : i + _MAX_CONCAT_INPUTS] for i in range(0, len(parts), _MAX_CONCAT_INPUTS))
        parts = tuple(op.Concat(*group, **node.attrs) if group[1:] else group[0] for group in groups)
    return parts[0]


def _gemm(node: Node, a: Value, b: Value, addend: Value | None = None) -> Value | None:
    """A single row or column is broadcast into the result by another GEMM, which cannot work in place."""
    y = node.outputs[0]
    if addend is None or addend.static or addend.size != y.size or 1 not in y.shape:
        return None
    beta = node.attrs["beta"]
    return op.Gemm(a, b, **node.attrs) + (addend if beta == 1 else addend * beta)


def _max_pool(node: Node, x: Value) -> _Outputs:
    """The kernel for indices and dilations looks for an element above `first - 1`.

    If the first is NaN, or a maximum so large that it equals `first - 1`, the index points before the plane.
    Any right index is at least the first element's.
    """
    y = node.outputs[0]
    window = pool_window(node.attrs, x, y)
    if len(node.outputs) == 1 and max(window.dilations) == 1:
        return None
    types = [y.type, TensorType(INT64, y.shape)]
    _, found = emit("MaxPool", [x], {**node.attrs, "storage_order": 0}, types=types)
    sources = window.sources()
    firsts = np.where(sources == PADDING, window.pixels - 1, sources).min(0).reshape(window.output)
    planes = constant(np.arange(math.prod(y.shape[:2])).reshape(*y.shape[:2], *[1] * window.rank), INT64)
    starts = planes * window.pixels
    indices = op.Max(found, starts + firsts)
    values = op.GatherElements(x.reshape((x.size,)), indices.reshape((y.size,))).reshape(y.shape)
    if node.attrs["storage_order"]:
        by_column = iota(window.input[::-1]).transpose(range(window.rank)[::-1]).reshape((window.pixels,))
        indices = starts + by_column.take(indices - starts)
    return [values, indices][: len(node.outputs)]


def _scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Value | None:
    """Some versions pick the kernel by the size of an element, and reduce an integer's bits as a float."""
    reduction = node.attrs["reduction"]
    if reduction == "none" or x.is_float:
        return None

    def reduced(into: Value, terms: Value) -> Value:
        wide = op.ScatterElements(into.astype(FLOAT64), indices, terms.astype(FLOAT64), **node.attrs)
        return wide.astype(INT64).astype(x.dtype)

    if x.dtype.itemsize < 8 or reduction == "mul":
        return reduced(x, updates)
    # float64 holds 53 bits, so the halves of a 64-bit integer go one after the other.
    (x_high, x_low), (high, low) = _halves(x), _halves(updates)
    result_high = reduced(x_high, high)
    if reduction != "add":  # only those that have the winning high half still compete
        loser = constant(-math.inf if reduction == "max" else math.inf, FLOAT64)
        winning = op.GatherElements(result_high, indices, axis=node.attrs["axis"])
        x_low = op.Where(x_high.equal(result_high), x_low.astype(FLOAT64), loser)
        low = op.Where(high.equal(winning), low.astype(FLOAT64), loser)
    return result_high * 2**32 + reduced(x_low, low)


def _halves(x: Value) -> tuple[Value, Value]:
    high = x / 2**32
    return high, x - high * 2**32


_WORKAROUNDS: dict[str, Callable[..., _Outputs]] = {
    "Concat": _concat,
    "Gemm": _gemm,
    "MaxPool": _max_pool,
    "ScatterElements": _scatter_elements,
}


def _with_spare_rows(node: Node, inputs: list[Value | None]) -> Value | None:
    """These kernels count their blocks in float32. Past 2^24 elements, some sizes lose the last block."""
    y = node.outputs[0]
    if node.op not in ("Clip", "Gather", "Pad", "Transpose") or UNKNOWN in y.shape:
        return None
    if math.ceil(np.float32(y.size) / _BLOCK) * _BLOCK >= y.size:
        return None
    x, *others = inputs
    assert x is not None
    longer = partial(_appended, math.ceil(_BLOCK * y.shape[0] / y.size))
    if node.op == "Gather" and node.attrs["axis"] % x.ndim == 0:
        assert others[0] is not None
        rows = x.take(longer(others[0].reshape((others[0].size,)), 0))
        return rows.slice(0, 0, others[0].size).reshape(y.shape)
    if node.op == "Pad" and node.attrs["mode"] != "constant" and x.shape[0] != y.shape[0]:
        raise UnsupportedError(f"ONNX Runtime's CUDA kernel would not write all of the padded {y.type}.")
    axis = (node.attrs.get("perm") or (-1,))[0] if node.op == "Transpose" else 0
    fill = others[1] if node.op == "Pad" and others[1:] else None
    return replay(node, [longer(x, axis, fill), *others])[0].slice(0, 0, y.shape[0])


def _appended(count: int, x: Value, axis: int, fill: Value | None = None) -> Value:
    shape = list(x.shape)
    shape[axis] = count
    return op.Concat(x, (constant(0, x.dtype) if fill is None else fill).expand(shape), axis=axis)
