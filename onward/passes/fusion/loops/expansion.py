"""Rewrites composite ops, such as Softmax and Gelu, as the simple ops that loops compute."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onward.ir import Graph, Node, TensorType, Value, constant, emit, op, scalar_of
from onward.ir.ops.normalization import per_channel
from onward.ir.ops.reductions import is_regular, reduced_axes
from onward.ir.schema import ELEMENTWISE, REDUCTIONS
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from onward.passes.fusion.loops.expressions import CHECKED_INDEX
from onward.passes.fusion.loops.limits import LoopLimits
from onward.passes.precision import widen


def expand_composites(graph: Graph, limits: LoopLimits) -> Graph:
    """Afterwards, the 16-bit floats of the loops are only moved and cast. Each op still rounds its result."""
    if limits.grid:
        graph = graph.rewrite(partial(_separate_addend, limits))
    narrow = [dtype for dtype in (BFLOAT16, FLOAT16) if dtype in limits.dtypes]
    return widen(graph, narrow, _is_arithmetic).rewrite(partial(_expanded, limits))


def _separate_addend(limits: LoopLimits, node: Node, inputs: list[Value | None]) -> Value | None:
    """cuBLAS needs a pass of its own to spread a Gemm's addend. The loop that follows adds it for free."""
    if node.op != "Gemm" or len(inputs) < 3 or node.outputs[0].dtype not in limits.dtypes:
        return None
    (a, b, addend), beta = inputs, node.attrs["beta"]
    if not beta:
        return op.Gemm(a, b, **node.attrs)
    return op.Add(op.Gemm(a, b, **node.attrs), addend if beta == 1 else op.Mul(addend, beta))


def _is_arithmetic(node: Node) -> bool:
    return node.op not in ("Cast", "Identity") and any(
        node.op in ops for ops in (ELEMENTWISE, REDUCTIONS, _EXPANSIONS)
    )


def _expanded(limits: LoopLimits, node: Node, inputs: list[Value | None]) -> Value | None:
    if node.op not in _EXPANSIONS or len(node.outputs) > 1 or not is_regular(node):
        return None
    y = _EXPANSIONS[node.op](node, *inputs) if node.operands[0].dtype == FLOAT32 else None
    if y is not None and limits.grid and node.op in ("GatherElements", "ScatterElements"):
        # The kernel cannot fail on an index out of range, so it makes the results for that index NaN.
        indices, size = inputs[1], node.operands[0].shape[node.attrs["axis"]]
        assert indices is not None
        return op.Where((indices >= -size) & (indices < size), y, math.nan)
    return y


def _softmax(node: Node, x: Value) -> Value:
    axis = node.attrs["axis"]
    shifted = x - x.max(axis, keepdims=True)
    powers = op.Exp(shifted)
    total = powers.sum(axis, keepdims=True)
    return shifted - op.Log(total) if node.op == "LogSoftmax" else powers * op.Reciprocal(total)


def _gelu(node: Node, x: Value) -> Value:
    if node.attrs["approximate"] == "tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 u)
        scale = 2 * math.sqrt(2 / math.pi)
        return x * op.Sigmoid(x * (x * x * (0.044715 * scale) + scale))
    return x * 0.5 * (op.Erf(x * math.sqrt(0.5)) + 1)


def _clipped(x: Value, low: Value | float | None = None, high: Value | float | None = None) -> Value:
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


def _power(node: Node, x: Value, exponent: Value) -> Value | None:
    return x * x * x if scalar_of(exponent) == 3 and x.shape == node.outputs[0].shape else None


def _mean_or_sum_square(node: Node, x: Value, *_: Value | None) -> Value | None:
    if (axes := reduced_axes(node)) is None:
        return None
    total = (x * x if node.op == "ReduceSumSquare" else x).sum(axes).reshape(node.outputs[0].shape)
    return total / (x.size // total.size) if node.op == "ReduceMean" else total


def _batch_norm(node: Node, x: Value, *vectors: Value) -> Value:
    scale, bias, mean, variance = (vector.astype(FLOAT32) for vector in vectors)
    slope = scale / op.Sqrt(variance + node.attrs["epsilon"])
    return x * per_channel(slope, x) + per_channel(bias - mean * slope, x)


def _one_hot(node: Node, x: Value, indices: Value) -> Value | None:
    """A mask of the indexed elements, if there is just one index along the axis, as with class labels."""
    axis = node.attrs["axis"] % x.ndim
    size = x.shape[axis]
    if indices.shape != (*x.shape[:axis], 1, *x.shape[axis + 1 :]) or size > 1 << 24:
        return None
    narrow = TensorType(INT32, indices.shape)
    (checked,) = emit(CHECKED_INDEX, [indices.astype(INT64)], {"size": size}, types=[narrow])
    return checked.equal(constant(np.arange(size).reshape(size, *[1] * (x.ndim - 1 - axis)), INT32))


def _gather(node: Node, x: Value, indices: Value) -> Value | None:
    mask = _one_hot(node, x, indices)
    return None if mask is None else op.Where(mask, x, 0).sum(node.attrs["axis"], keepdims=True)


def _scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value | None:
    mask = _one_hot(node, x, indices) if node.attrs["reduction"] in ("none", "add") else None
    if mask is None:
        return None
    return op.Where(mask, x + updates if node.attrs["reduction"] == "add" else updates, x)


_EXPANSIONS: dict[str, Callable[..., Value | None]] = {
    "BatchNormalization": _batch_norm,
    "Clip": lambda node, x, *bounds: _clipped(x, *bounds),
    "GatherElements": _gather,
    "Gelu": _gelu,
    "HardSigmoid": lambda node, x: _clipped(x * node.attrs["alpha"] + node.attrs["beta"], 0, 1),
    "HardSwish": lambda node, x: x * _clipped(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda node, x: op.Where(x >= 0, x, x * node.attrs["alpha"]),
    "LogSoftmax": _softmax,
    "Pow": _power,
    "PRelu": lambda node, x, slope: op.Where(x > 0, x, x * slope),
    "ReduceMean": _mean_or_sum_square,
    "ReduceSumSquare": _mean_or_sum_square,
    "ScatterElements": _scatter,
    "Softmax": _softmax,
    "Sum": lambda node, *terms: reduce(op.Add, terms),
}
