"""Normalisations, and Dropout as an op. BatchNorm and LayerNorm have gradient ops of their own."""

import math
from collections.abc import Sequence

from onward.ir import Node, Value, array_of, constant, op
from onward.ir.ops.normalization import (
    BATCH_NORM,
    LAYER_NORM,
    batch_norm_gradient,
    group_standardize,
    layer_norm,
    layer_norm_gradient,
    nonzero,
    per_channel,
    values_per_channel,
)
from onward.passes.autodiff.registry import Cotangents, composite, joint


def _total(*terms: Value | None) -> Value | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


@joint(BATCH_NORM)
def _training_batch_norm(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    (x, scale, *_), (y, mean, variance) = node.operands, node.outputs
    g, g_mean, g_variance = incoming
    direct: Cotangents = [None]
    if g is not None:
        rectified = y if node.attrs["relu"] else None
        direct = batch_norm_gradient(g, x, scale, mean, variance, rectified, node.attrs["epsilon"])
    slope = None
    if g_mean is not None or g_variance is not None:
        centered = x.astype(mean.dtype) - per_channel(mean, x)
        slope = _total(
            None if g_mean is None else per_channel(g_mean, x).expand(x.shape),
            None if g_variance is None else centered * per_channel(2 * g_variance, x),
        )
    through_statistics = None if slope is None else (slope / values_per_channel(x)).astype(x.dtype)
    return [_total(direct[0], through_statistics), *direct[1:]]


@joint("BatchNormalization")
def _inference_batch_norm(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    (g,), (x, scale, _, mean, variance) = incoming, node.operands
    assert g is not None
    others = [0, *range(2, x.ndim)]
    inverse_std = op.Reciprocal(op.Sqrt(variance + node.attrs["epsilon"]))
    slope = scale * inverse_std
    d_bias, d_scale = g.sum(others), (g * (x - per_channel(mean, x))).sum(others) * inverse_std
    return [g * per_channel(slope, x), d_scale, d_bias, -d_bias * slope, -0.5 * d_scale * slope * inverse_std]


@joint(LAYER_NORM)
def _layer_norm(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    rows, scale = node.operands[0], [*node.inputs, None][1]
    (_, mean, inverse_std), (g, g_mean, g_inverse) = node.outputs, incoming
    direct: Cotangents = [None] if g is None else layer_norm_gradient(g, rows, mean, inverse_std, scale)
    slope = _total(
        None if g_mean is None else g_mean.expand(rows.shape),
        None if g_inverse is None else (mean - rows.astype(mean.dtype)) * (g_inverse * inverse_std**3),
    )
    through_statistics = None if slope is None else (slope / rows.shape[1]).astype(rows.dtype)
    return [_total(direct[0], through_statistics), *direct[1:]]


def _as_rows(x: Value, axis: int) -> Value:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@composite("LayerNormalization")
def _layer_normalization(node: Node, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis, epsilon = node.attrs["axis"], node.attrs["epsilon"]
    rows = _as_rows(x, axis)
    if all(vector.shape == x.shape[axis:] for vector in node.operands[1:]):
        flat = [None if vector is None else vector.reshape(rows.shape[1:]) for vector in (scale, bias)]
        y, *statistics = layer_norm(rows, flat[0], flat[1], epsilon)
    else:
        y, *statistics = layer_norm(rows, None, None, epsilon)
        y = y.reshape(x.shape) * scale
        y = y if bias is None else y + bias
    results = zip([y, *statistics], node.outputs, strict=False)
    return [result.reshape(output.shape).astype(output.dtype) for result, output in results]


def _is_all(vector: Value, number: float) -> bool:
    return vector.static and bool((array_of(vector) == number).all())


def _scale_and_shift(x: Value, scale: Value, bias: Value) -> Value:
    x = x if _is_all(scale, 1) else x * per_channel(scale, x)
    return x if _is_all(bias, 0) else x + per_channel(bias, x)


@composite("InstanceNormalization")
def _instance_normalization(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    y = layer_norm(_as_rows(x, 2), None, None, node.attrs["epsilon"])[0]
    return _scale_and_shift(y.reshape(x.shape), scale, bias)


@composite("GroupNormalization")
def _group_normalization(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    return _scale_and_shift(
        group_standardize(x, node.attrs["num_groups"], node.attrs["epsilon"]), scale, bias
    )


@composite("LpNormalization")
def _lp_normalization(node: Node, x: Value) -> Value:
    if node.attrs["p"] == 1:
        return x / nonzero(abs(x).sum(node.attrs["axis"], keepdims=True))
    return x / op.Sqrt(nonzero((x * x).sum(node.attrs["axis"], keepdims=True)))


@composite("LRN")
def _local_response(node: Node, x: Value) -> Value:
    size, channels = node.attrs["size"], x.shape[1]
    squares = op.Pad(x * x, [(size - 1) // 2, size // 2], None, [1])
    first, *others = (squares.slice(1, start, start + channels) for start in range(size))
    base: Value = node.attrs["bias"] + node.attrs["alpha"] / size * sum(others, first)
    return x * base ** -float(node.attrs["beta"])


@joint("Dropout")
def _dropout(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    g, (ratio, training) = incoming[0], [*node.inputs, None, None][1:3]
    if g is None or training is None:
        return [g]
    dropped = (constant(0.5) if ratio is None else ratio).astype(g.dtype).masked(training)
    return [g.masked(node.outputs[1]) / (1 - dropped)]
