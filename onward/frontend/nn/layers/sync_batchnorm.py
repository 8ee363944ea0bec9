"""The statistics of BatchNorm over the rows of all ranks."""

from typing import NamedTuple

import numpy as np

from onward.ir import Value, constant, op
from onward.ir.ops.collectives import sum_over_ranks
from onward.ir.ops.gradients import stop_gradient
from onward.ir.ops.normalization import training_batch_norm, values_per_channel
from onward.ir.types import FLOAT64


class Moments(NamedTuple):
    values: Value  # how many there are in each channel
    mean: Value
    variance: Value


def moments_over_ranks(x: Value) -> Moments:
    """One all-reduce, and one more for the gradient. Two calls on the same `x` are merged.

    Each rank takes its own moments about its own mean. They are joined in float64, where the square of a
    large mean leaves the variance enough digits.
    """
    channels, own_count = x.shape[1], values_per_channel(x)
    ones = constant(np.ones(channels, x.dtype))
    _, *own = training_batch_norm(x, ones, constant(np.zeros(channels, x.dtype)), epsilon=1.0)
    mean, variance = (moment.astype(FLOAT64) for moment in own)
    sums = sum_over_ranks(op.Concat(mean, variance + mean * mean, np.ones(1), axis=0) * own_count)
    count = stop_gradient(sums.take(2 * channels))
    averages = sums / op.Max(count, 1)
    mean = averages.slice(0, 0, channels)
    variance = abs(averages.slice(0, channels, 2 * channels) - mean * mean)  # rounding may leave it below 0
    return Moments(*(value.astype(own[0].dtype) for value in (count, mean, variance)))
