"""Normalisations and Dropout, whose operands and modes have changed from opset to opset."""

import math
from collections.abc import Sequence

from onward.errors import ShapeError
from onward.ir.builder import emit, op
from onward.ir.constants import scalar_of
from onward.ir.ops.normalization import (
    inverse_rms,
    moments,
    nonzero,
    rms_standardize,
    statistics_dtype,
    training_batch_norm,
)
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import BOOL, TensorType
from onward.ir.value import Value, full


@importer("BatchNormalization")
def _batch_norm(source: SourceNode) -> Sequence[Value]:
    """The IR's BatchNormalization is always in inference mode: ORT's training kernel is not reliable."""
    given, *stored = source.required(5)
    x = given
    if given.ndim == 1 or not source.attrs.get("spatial", 1):  # every activation is a channel of its own
        x = given.reshape((given.shape[0], math.prod(given.shape[1:])))
    scale, bias, mean, variance = (vector.reshape((vector.size,)) for vector in stored)
    epsilon, kept = source.attrs["epsilon"], source.attrs["momentum"]
    if not source.attrs.get("training_mode", source.outputs > 1):
        vectors = [vector.astype(x.dtype) for vector in (scale, bias, mean, variance)]
        return [op.BatchNormalization(x, *vectors, epsilon=epsilon).reshape(given.shape)]
    y, *batch = training_batch_norm(x, scale, bias, epsilon=epsilon)
    saved = [new.astype(old.dtype).reshape(old.shape) for old, new in zip(stored[2:], batch, strict=True)]
    running = [old * kept + new * (1 - kept) for old, new in zip(stored[2:], saved, strict=True)]
    return [y.reshape(given.shape), *running, *saved]


@importer("GroupNormalization")
def _group_norm(source: SourceNode, x: Value, scale: Value, bias: Value) -> Value:
    groups = source.attrs["num_groups"]
    if groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"GroupNormalization cannot divide {x.shape[1]} channels into {groups} groups")
    if source.opset < 21 and scale.size == groups:  # one scale and bias for each group, not for each channel
        spread = (groups, x.shape[1] // groups)
        scale, bias = (vector.unsqueeze(1).expand(spread).reshape(x.shape[1:2]) for vector in (scale, bias))
    return op.GroupNormalization(x, scale, bias, num_groups=groups, epsilon=source.attrs["epsilon"])


def rms_norm(x: Value, scale: Value, axis: int, epsilon: float) -> tuple[Value, Value]:
    """The result, and the inverse root, which ONNX Runtime's variants have as an optional output."""
    axes = range(axis % x.ndim, x.ndim)
    return rms_standardize(x, axes, epsilon).astype(scale.dtype) * scale, inverse_rms(x, axes, epsilon)


@importer("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(source: SourceNode, x: Value, scale: Value) -> Sequence[Value]:
    return rms_norm(x, scale, source.attrs.get("axis", -1), source.attrs.get("epsilon", 1e-5))


@importer("MeanVarianceNormalization")
def _mean_variance_norm(source: SourceNode, given: Value) -> Value:
    x = given.astype(statistics_dtype(given))
    mean, variance = moments(x, source.attrs["axes"] or range(x.ndim))
    std = op.Sqrt(nonzero(variance)).masked(variance > 0)
    return ((x - mean) / nonzero(std + source.attrs.get("epsilon", 1e-9))).astype(given.dtype)


@importer("Dropout")
def _dropout(source: SourceNode, x: Value, ratio: Value | None = None) -> Sequence[Value]:
    training = source.optional(2)
    if training is None or scalar_of(training) == 0 or scalar_of(ratio) == 0:
        return [op.Identity(x), full(TensorType(BOOL if source.opset >= 10 else x.dtype, x.shape), 1)]
    return emit("Dropout", source.inputs, source.attrs, outputs=2)  # the gradient reads the mask
