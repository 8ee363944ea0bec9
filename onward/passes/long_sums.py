"""Splits very long sums into blocks. A running float32 total is off by up to 1e-8 for each term."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby

from onward.ir import Graph, Node, Value, ints_of, op
from onward.ir.ops.reductions import is_regular, reduced_axes
from onward.ir.types import FLOAT16, FLOAT32, FLOAT64

# The most terms of one running total. Along the last axis, each of a vector's lanes has its own.
_LONGEST, _BLOCK, _LANES = 4096, 128, 8
# Higher limits, for kernels that keep partial totals and for ops where blocks cost more passes over the data.
_LONGEST_IN_PARTS, _LONGEST_NORMALIZED, _LONGEST_MATMUL = 1 << 14, 1 << 18, 1 << 20

_Sum = Callable[[Value], Value]


def _log_sum_exp(x: Value, total: _Sum, axes: Sequence[int]) -> Value:
    peak = x.max(axes, keepdims=True)
    peak = op.Where(op.IsInf(peak), 0, peak)
    return op.Log(total(op.Exp(x - peak))) + peak


_REDUCTIONS: dict[str, Callable[[Value, _Sum, Sequence[int]], Value]] = {
    "ReduceSum": lambda x, total, _: total(x),
    "ReduceMean": lambda x, total, axes: total(x) / math.prod(x.shape[axis] for axis in axes),
    "ReduceSumSquare": lambda x, total, _: total(x * x),
    "ReduceL1": lambda x, total, _: total(abs(x)),
    "ReduceL2": lambda x, total, _: op.Sqrt(total(x * x)),
    "ReduceLogSum": lambda x, total, _: op.Log(total(x)),
    "ReduceLogSumExp": _log_sum_exp,
}
_IN_FUSED_LOOPS = ("ReduceSum", "ReduceMean", "ReduceSumSquare")


def split_long_sums(graph: Graph, *, fuses_loops: bool = False) -> Graph:
    """Expects a lowered graph with settled layouts. A graph of ordinary sizes stays as it is."""

    def split(node: Node, inputs: list[Value | None]) -> Value | Sequence[Value] | None:
        if node.op not in _SPLITS or not is_regular(node):
            return None
        if not node.outputs[0].is_float or node.outputs[0].dtype == FLOAT64:
            return None
        results = _SPLITS[node.op](fuses_loops, node, *inputs)
        pairs = zip(results or (), node.outputs, strict=False)
        return [new.reshape(old.shape).astype(old.dtype) for new, old in pairs] or None

    return graph.rewrite(split).map_bodies(partial(split_long_sums, fuses_loops=fuses_loops))


def _reduction(fuses_loops: bool, node: Node, x: Value, *_: Value | None) -> list[Value] | None:
    axes = reduced_axes(node)
    if axes is None:
        return None
    runs = _runs(x, axes)
    if fuses_loops and x.dtype != FLOAT16 and node.op in _IN_FUSED_LOOPS:
        is_long = any(is_summed and size > _LONGEST_IN_PARTS for is_summed, size in runs[1:-1])
    else:
        along = runs.pop()[1] if runs and runs[-1][0] else 1
        across = math.prod(size for is_summed, size in runs if is_summed)
        is_long = along > 2 * _LONGEST or across > _LONGEST or along * across > _LONGEST_NORMALIZED
    if not is_long:
        return None
    return [_REDUCTIONS[node.op](x.astype(FLOAT32), partial(_blocked_sum, axes=axes), axes)]


def _softmax(fuses_loops: bool, node: Node, x: Value) -> list[Value] | None:
    axis = node.attrs["axis"] % x.ndim
    if x.shape[axis] <= _LONGEST_NORMALIZED:
        return None
    shifted = x.astype(FLOAT32) - x.astype(FLOAT32).max(axis, keepdims=True)
    powers = op.Exp(shifted)
    total = _blocked_sum(powers, [axis])
    return [shifted - op.Log(total) if node.op == "LogSoftmax" else powers / total]


def _layer_norm(
    fuses_loops: bool, node: Node, x: Value, scale: Value, bias: Value | None = None
) -> list[Value] | None:
    axes = range(node.attrs["axis"] % x.ndim, x.ndim)
    if (count := math.prod(x.shape[axes.start :])) <= _LONGEST_NORMALIZED:
        return None
    mean = _blocked_sum(x.astype(FLOAT32), axes) / count
    centered = x.astype(FLOAT32) - mean
    inverse = 1 / op.Sqrt(_blocked_sum(centered * centered, axes) / count + node.attrs["epsilon"])
    y = centered * inverse * scale.astype(FLOAT32)
    return [y if bias is None else y + bias.astype(FLOAT32), mean, inverse]


def _cumulative_sum(fuses_loops: bool, node: Node, x: Value, axis: Value) -> list[Value] | None:
    if not axis.static or x.shape[ints_of(axis)[0]] <= _LONGEST:
        return None
    return [op.CumSum(x.astype(FLOAT64), axis, **node.attrs)]


def _gemm(fuses_loops: bool, node: Node, a: Value, b: Value, c: Value | None = None) -> list[Value] | None:
    """A Gemm that sums over rows, as for a weight's gradient. ORT has partial totals unless `a` is 1-D."""
    attrs, is_vector = node.attrs, node.outputs[0].shape[0] == 1
    if attrs["transB"] or not (attrs["transA"] or is_vector) or a.dtype != FLOAT32:
        return None
    terms = b.shape[0]
    longest, block = _LONGEST_MATMUL, _LONGEST
    if is_vector and not fuses_loops:
        longest, block = _LONGEST_IN_PARTS, _BLOCK
    if terms <= longest:
        return None
    left, right = (_cut(x.reshape((1, terms, x.size // terms)), block) for x in (a, b))
    totals = [_blocked_sum(x.squeeze(0).mT @ y.squeeze(0), [0]) for x, y in zip(left, right, strict=True)]
    y = reduce(op.Add, totals) * attrs["alpha"]
    return [y if c is None else y + c * attrs["beta"]]


def _runs(x: Value, axes: Sequence[int]) -> list[tuple[bool, int]]:
    """Merges adjacent axes that are all summed or all kept. Gives (is summed, size) for each group."""
    sizes = [(axis in axes, size) for axis, size in enumerate(x.shape) if size > 1]
    return [(key, math.prod(size for _, size in run)) for key, run in groupby(sizes, lambda item: item[0])]


def _blocked_sum(x: Value, axes: Sequence[int]) -> Value:
    """Sums in blocks, and keeps the summed axes with size 1."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    after = 1
    for is_summed, size in reversed(_runs(x, axes)):
        if is_summed:
            x = _sum_of_middle(x.reshape((x.size // size // after, size, after)))
        else:
            after *= size
    return x.reshape(kept)


def _sum_of_middle(x: Value) -> Value:
    _, terms, after = x.shape
    block = _BLOCK * (_LANES if after == 1 else 1)
    if terms <= block:
        return x.sum(1, keepdims=True)
    return reduce(op.Add, (_sum_of_middle(part.sum(2)) for part in _cut(x, block)))


def _cut(x: Value, block: int) -> list[Value]:
    """Splits the middle of three axes into blocks. If no block size divides it, the rest is a second part."""
    before, terms, after = x.shape
    block = next((size for size in range(block, block // 8, -1) if terms % size == 0), block)
    whole = terms - terms % block
    if whole == terms:
        return [x.reshape((before, terms // block, block, after))]
    blocks = x.slice(1, 0, whole).reshape((before, terms // block, block, after))
    return [blocks, x.slice(1, whole, terms).unsqueeze(1)]


_SPLITS: dict[str, Callable[..., list[Value] | None]] = {
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "CumSum": _cumulative_sum,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
}
