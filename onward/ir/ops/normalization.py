"""Normalisations: Onward's own ops for training, and the formulas that readers and layers share."""

import math
from collections.abc import Sequence

import numpy as np

from onward.ir.builder import emit, op
from onward.ir.types import FLOAT32, DType, TensorType
from onward.ir.value import Value

BATCH_NORM = "onward.BatchNorm"
BATCH_NORM_AGAIN = "onward.BatchNormAgain"  # takes the mean and the variance after the bias
BATCH_NORM_GRADIENT = "onward.BatchNormGradient"
LAYER_NORM = "onward.LayerNorm"
LAYER_NORM_GRADIENT = "onward.LayerNormGradient"


def statistics_dtype(x: Value) -> DType:
    """Sums of many 16-bit floats are taken in float32."""
    return FLOAT32 if x.dtype.itemsize < FLOAT32.itemsize else x.dtype


def per_channel(vector: Value, x: Value) -> Value:
    """Shapes a vector so that it broadcasts along axis 1 of `x`."""
    return vector.reshape((vector.size, *(1,) * (x.ndim - 2)))


def values_per_channel(x: Value) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def training_batch_norm(
    x: Value, scale: Value, bias: Value, residual: Value | None = None, *, epsilon: float, relu: bool = False
) -> tuple[Value, ...]:
    """`relu(normalised * scale + bias + residual)`, and the mean and biased variance of each channel."""
    vector = TensorType(statistics_dtype(x), x.shape[1:2])
    inputs = [x, scale.astype(vector.dtype), bias.astype(vector.dtype), residual]
    return emit(BATCH_NORM, inputs, {"epsilon": epsilon, "relu": relu}, types=[x.type, vector, vector])


def batch_norm_gradient(
    g: Value, x: Value, scale: Value, mean: Value, variance: Value, rectified: Value | None, epsilon: float
) -> tuple[Value, ...]:
    """The gradients of x, scale, bias and residual. `rectified` is the output, if it went through a ReLU."""
    inputs = [g, x, scale, mean, variance, rectified]
    types = [x.type, scale.type, scale.type, x.type]
    return emit(BATCH_NORM_GRADIENT, inputs, {"epsilon": epsilon}, types=types)


def layer_norm(rows: Value, scale: Value | None, bias: Value | None, epsilon: float) -> tuple[Value, ...]:
    """Normalises each row of a matrix. Also gives the columns of means and inverse standard deviations."""
    column = TensorType(statistics_dtype(rows), (rows.shape[0], 1))
    return emit(LAYER_NORM, [rows, scale, bias], {"epsilon": epsilon}, types=[rows.type, column, column])


def layer_norm_gradient(
    g: Value, rows: Value, mean: Value, inverse_std: Value, scale: Value | None
) -> tuple[Value, ...]:
    """The gradients of the rows, the scale and the bias."""
    vector = TensorType(rows.dtype, rows.shape[1:])
    return emit(LAYER_NORM_GRADIENT, [g, rows, mean, inverse_std, scale], types=[rows.type, vector, vector])


def nonzero(x: Value) -> Value:
    """1 in place of 0, so that neither a quotient nor the slope of a root is NaN."""
    return x + x.equal(0).astype(x.dtype)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with `axes` kept."""
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    return mean, (centered * centered).mean(axes, keepdims=True)


def group_standardize(x: Value, groups: int, epsilon: float) -> Value:
    """Mean 0 and variance 1 within each group of channels of each sample."""
    grouped = x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    ones = np.ones(groups, x.dtype)
    return op.InstanceNormalization(grouped, ones, np.zeros_like(ones), epsilon=epsilon).reshape(x.shape)


def rms_standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Root mean square 1 over `axes`."""
    return (x.astype(statistics_dtype(x)) * inverse_rms(x, axes, epsilon)).astype(x.dtype)


def inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    wide = x.astype(statistics_dtype(x))
    return op.Reciprocal(op.Sqrt((wide * wide).mean(axes, keepdims=True) + epsilon))
