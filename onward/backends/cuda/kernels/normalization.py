"""BatchNorm and GroupNorm as formulas that fuse into few passes over a channels-last tensor."""

import math
from collections.abc import Sequence

from onward.backends.backend import Backend
from onward.backends.cuda.kernels.registry import lowering
from onward.ir import Graph, Node, Value, emit, op
from onward.ir.ops.gradients import stop_gradient
from onward.ir.ops.normalization import (
    BATCH_NORM,
    BATCH_NORM_AGAIN,
    BATCH_NORM_GRADIENT,
    LAYER_NORM,
    per_channel,
    statistics_dtype,
    values_per_channel,
)
from onward.ir.schema import ELEMENTWISE
from onward.ir.types import FLOAT32
from onward.passes.patterns import Op

_SAMPLED_PIXELS = 32
# How GroupNorm and InstanceNorm come out of `decompose`.
_ROWS_STANDARDIZED = Op(LAYER_NORM, Op("Reshape", "x", "_"), name="rows")


def _moments(x: Value, guess: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance from one pass, with `axes` kept.

    The squares are taken about a `guess` of the mean, or a large mean would cancel the variance's digits. A
    guess that is k standard deviations off multiplies the variance's rounding error by 1 + k * k.
    """
    shifted = x - guess
    mean, offset, square = (terms.mean(axes, keepdims=True) for terms in (x, shifted, shifted * shifted))
    return mean, abs(square - offset * offset)  # rounding may leave it below 0


@lowering(BATCH_NORM)
def _batch_norm(
    backend: Backend, node: Node, x: Value, scale: Value, bias: Value, residual: Value | None = None
) -> Sequence[Value] | None:
    if statistics_dtype(x) != FLOAT32 or min(x.shape) < 1:
        return None
    count = values_per_channel(x)
    rows = x.moveaxis(1, -1).reshape((count, x.shape[1])).astype(FLOAT32)
    # The median of three rows, at irregular places so as to miss the borders of images. Expanded first, it is
    # computed inside the pass, and needs no launch of its own.
    a, b, c = (rows.take(int(count * place)).expand(rows.shape) for place in (0.2361, 0.4142, 0.7321))
    median = op.Max(op.Min(a, b), op.Min(op.Max(a, b), c))
    mean, variance = (moment.reshape(scale.shape) for moment in _moments(rows, median, [0]))
    operands = [x, scale, bias, mean, variance, residual]
    return *emit(BATCH_NORM_AGAIN, operands, node.attrs, types=[node.outputs[0].type]), mean, variance


@lowering(BATCH_NORM_GRADIENT)
def _batch_norm_gradient(backend: Backend, node: Node, *operands: Value) -> Sequence[Value] | None:
    """Without a residual, the ReLU's mask follows from x, which saves both passes from reading the output."""
    g, x, scale, mean, variance, *rectified = operands
    forward = rectified[0].made_by(BATCH_NORM_AGAIN) if rectified else None
    if forward is None or not forward.attrs["relu"] or len(forward.operands) > 5:
        return None
    attrs = {**forward.attrs, "relu": False}
    unrectified = emit(BATCH_NORM_AGAIN, forward.operands, attrs, types=[rectified[0].type])
    if not g.made_by(*ELEMENTWISE):  # masked in float32, it is not worth storing between the passes
        g = g.astype(scale.dtype)
    types = [*(y.type for y in node.outputs[:3]), g.type]
    *results, masked = emit(node.op, [g, x, scale, mean, variance, *unrectified], node.attrs, types=types)
    return *results, masked.astype(node.outputs[3].dtype)


@lowering("BatchNormalization")
def _inference_batch_norm(backend: Backend, node: Node, x: Value, *vectors: Value) -> Value | None:
    """As element-wise ops, which the transposes can pass."""
    if len(node.outputs) > 1 or x.ndim < 2:
        return None
    scale, bias, mean, variance = (per_channel(vector.astype(statistics_dtype(x)), x) for vector in vectors)
    slope = scale / op.Sqrt(variance + node.attrs["epsilon"])
    return ((x.astype(mean.dtype) - mean) * slope + bias).astype(node.outputs[0].dtype)


def split_group_norms(graph: Graph) -> Graph:
    """Runs before autodiff. Afterwards, GroupNorm and InstanceNorm sum by sample and channel, in any layout.

    As rows of a LayerNorm, their groups would have to be contiguous. A scale and a bias by channel join the
    arithmetic on those sums, so that their gradients need no pass of their own.
    """
    factors: dict[Value, tuple[Value, Value]] = {}  # the centered values and the slope of each new result

    def rule(node: Node, inputs: list[Value | None]) -> Value | None:
        y, operands = node.outputs[0], [x for x in inputs if x is not None]
        if node.op == "Reshape" and (found := _ROWS_STANDARDIZED.match(operands[0])):
            x, rows, norm = found["x"], found["rows"], found.node("rows")
            if rows is not norm.outputs[0] or x.type != y.type or not _has_groups(x, rows.shape[0]):
                return None
            centered, slope = _standardized(x, rows.shape[0], norm.attrs["epsilon"])
        elif node.op in ("Add", "Mul") and operands[0] in factors and _is_by_channel(*operands):
            centered, slope = factors[operands[0]]
            if node.op == "Add":
                return operands[0] + operands[1].expand(slope.shape)
            slope = slope * operands[1]
        else:
            return None
        factors[result := centered * slope] = centered, slope
        return result

    return graph.rewrite(rule) if any(node.op == LAYER_NORM for node in graph.nodes) else graph


def _has_groups(x: Value, rows: int) -> bool:
    """Whether each of so many rows is some whole channels of a sample, and not just the last axis."""
    if x.ndim < 3 or x.dtype != FLOAT32 or min(x.shape) < 1:
        return False
    return rows % x.shape[0] == 0 and math.prod(x.shape[:2]) % rows == 0 and x.size // rows != x.shape[-1]


def _is_by_channel(x: Value, other: Value) -> bool:
    shape = (x.shape[1], *(1,) * (x.ndim - 2))
    return other.shape in (shape, (1, *shape))


def _standardized(x: Value, groups: int, epsilon: float) -> tuple[Value, Value]:
    """`x` less the mean of its group, and the inverse standard deviations. `groups` counts all samples'."""
    pixels, small = math.prod(x.shape[2:]), (*x.shape[:2], *(1,) * (x.ndim - 2))
    sample = x.reshape((*x.shape[:2], pixels)).slice(2, 0, pixels, pixels // _SAMPLED_PIXELS | 1)
    guess = stop_gradient(sample.mean(2)).reshape(small)
    means, variances = (each.reshape((groups, -1)) for each in _moments(x, guess, range(2, x.ndim)))
    mean = means.mean(1, keepdims=True)
    apart = means - mean
    inverse = op.Reciprocal(op.Sqrt((variances + apart * apart).mean(1, keepdims=True) + epsilon))
    mean, inverse = (each.expand(means.shape).reshape(small) for each in (mean, inverse))
    return x - mean, inverse
