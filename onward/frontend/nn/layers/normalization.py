"""Batch, instance, layer, group and RMS normalisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onward.errors import OnwardError, ShapeError
from onward.frontend.nn.module import Module
from onward.frontend.state import Buffer, Parameter, State
from onward.frontend.tensor import Tensor
from onward.frontend.trace import current_trace
from onward.ir import Shape, Value, constant, op
from onward.ir.ops.collectives import sum_over_ranks
from onward.ir.ops.gradients import stop_gradient
from onward.ir.ops.normalization import (
    group_standardize,
    moments,
    per_channel,
    rms_standardize,
    training_batch_norm,
    values_per_channel,
)
from onward.ir.types import FLOAT64

# The running mean and the running variance.
Running = tuple[Tensor, Tensor]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    *,
    training: bool,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of [batch, channels, ...]: by the batch's statistics when `training`.

    Running statistics that are buffers then move by `momentum` toward the batch's (ONNX's attribute is one
    minus this). A batch with a single value for each channel has no variance, and is treated as in inference.
    """
    _check_channels(x, weight, bias, *running or ())
    scale, shift = _or_filled(weight, 1, x, x.shape[1:2]), _or_filled(bias, 0, x, x.shape[1:2])
    training = training and current_trace().training
    if training and current_trace().sync_batchnorm:
        return _sync_batch_norm(x.value, scale, shift, running, momentum, eps)
    if running is None:
        if training:
            return Tensor(training_batch_norm(x.value, scale, shift, epsilon=eps)[0])
        # Standard ops, which export with a dynamic batch.
        mean, variance = moments(x.value, [0, *range(2, x.ndim)])
        slope = per_channel(scale, x.value) / op.Sqrt(variance + eps)
        return Tensor((x.value - mean) * slope + per_channel(shift, x.value))
    count = values_per_channel(x.value)
    if not training or count < 2:
        statistics = (statistic.value.astype(x.dtype) for statistic in running)
        return Tensor(op.BatchNormalization(x.value, scale, shift, *statistics, epsilon=eps))
    y, mean, variance = training_batch_norm(x.value, scale, shift, epsilon=eps)
    _update_running(running, mean, variance * (count / (count - 1)), momentum)
    return Tensor(y)


def _sync_batch_norm(
    x: Value, scale: Value, shift: Value, running: Running | None, momentum: float | Tensor, eps: float
) -> Tensor:
    count, mean, variance = _moments_over_ranks(x)
    if running is not None:
        # How many values there are is known only when the step runs.
        mean = op.Where(count > 1, mean, running[0].value.astype(mean.dtype))
        variance = op.Where(count > 1, variance, running[1].value.astype(mean.dtype))
        _update_running(running, mean, variance * op.Where(count > 1, count / (count - 1), 1), momentum)
    statistics = mean.astype(x.dtype), variance.astype(x.dtype)
    return Tensor(op.BatchNormalization(x, scale, shift, *statistics, epsilon=eps))


class _Moments(NamedTuple):
    values: Value  # how many there are in each channel
    mean: Value
    variance: Value


def _moments_over_ranks(x: Value) -> _Moments:
    """BatchNorm's statistics over all ranks, in one all-reduce. Two calls on the same `x` are merged.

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
    return _Moments(*(value.astype(own[0].dtype) for value in (count, mean, variance)))


def _check_channels(x: Tensor, *vectors: Tensor | None) -> None:
    if x.ndim < 2 or not x.value.is_float:
        raise ShapeError(f"The input is {x.value.type}, but must be floats of [batch, channels, ...].")
    for vector in vectors:
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ShapeError(
                f"The input is {x.value.type}, but must have {vector.value.size} channels on axis 1."
            )


def _or_filled(given: Tensor | None, default: float, x: Tensor, shape: Shape) -> Value:
    return constant(np.full(shape, default, x.dtype)) if given is None else given.value.astype(x.dtype)


def _update_running(running: Running, mean: Value, variance: Value, momentum: float | Tensor) -> None:
    for old, observed in zip(running, (mean, variance), strict=True):
        if isinstance(old, State):
            rate = momentum.value.astype(old.dtype) if isinstance(momentum, Tensor) else momentum
            new = stop_gradient(observed).astype(old.dtype)
            old.assign(Tensor(old.value + (new - old.value) * rate))


def _scale_and_shift(shape: Shape, *, affine: bool, bias: bool) -> tuple[Parameter | None, Parameter | None]:
    if not shape or min(shape) < 1:
        raise OnwardError(f"A normalisation needs sizes of at least 1, not {list(shape)}.")
    weight = Parameter(np.ones(shape, np.float32)) if affine else None
    return weight, Parameter(np.zeros(shape, np.float32)) if affine and bias else None


class _ChannelNorm(Module):
    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        if momentum is not None and not 0 <= momentum <= 1:
            raise OnwardError(
                f"The momentum of running statistics lies between 0 and 1; {momentum} does not."
            )
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight, self.bias = _scale_and_shift((num_features,), affine=affine, bias=bias)
        self.running_mean = Buffer(np.zeros(num_features, np.float32)) if track_running_stats else None
        self.running_var = Buffer(np.ones(num_features, np.float32)) if track_running_stats else None
        self.num_batches_tracked = Buffer(np.array(0, np.int64)) if track_running_stats else None

    def _check_rank(self, x: Tensor) -> None:
        if x.ndim not in self._ranks:
            raise ShapeError(
                f"The input is {x.value.type}, but must have {' or '.join(map(str, self._ranks))} axes."
            )

    def _running(self) -> Running | None:
        mean, variance = self.running_mean, self.running_var
        return None if mean is None or variance is None else (mean, variance)

    def _by_batch(self, x: Tensor, momentum: float | Tensor, *, training: bool) -> Tensor:
        state = self.weight, self.bias, self._running()
        return batch_norm(x, *state, training=training, momentum=momentum, eps=self.eps)


class _BatchNorm(_ChannelNorm):
    """With `momentum=None` the running statistics are the plain average over all batches."""

    def forward(self, x: Tensor) -> Tensor:
        self._check_rank(x)
        batches = self.num_batches_tracked
        shared = current_trace().sync_batchnorm
        if batches is None or not self.training or (values_per_channel(x.value) < 2 and not shared):
            return self._by_batch(x, 0, training=self.training)
        counts = (_moments_over_ranks(x.value).values > 1).astype(batches.dtype) if shared else 1
        batches.assign(Tensor(batches.value + counts))
        if self.momentum is None:
            return self._by_batch(x, Tensor(1 / op.Max(batches.value.astype(np.float32), 1)), training=True)
        return self._by_batch(x, self.momentum, training=True)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        self._check_rank(x)
        if x.ndim == self._ranks[0]:  # one sample, without a batch axis
            return Tensor(self.forward(Tensor(x.value.unsqueeze(0))).value.squeeze(0))
        _check_channels(x, self.weight, self.running_mean)
        if (running := self._running()) is not None:
            count = math.prod(x.shape[2:])
            if not self.training or count < 2 or not x.shape[0]:
                return self._by_batch(x, 0, training=False)
            mean, variance = (
                moment.mean(0).reshape(x.shape[1:2]) for moment in moments(x.value, range(2, x.ndim))
            )
            _update_running(running, mean, variance * (count / (count - 1)), self.momentum or 0)
        scale, shift = _or_filled(self.weight, 1, x, x.shape[1:2]), _or_filled(self.bias, 0, x, x.shape[1:2])
        return Tensor(op.InstanceNormalization(x.value, scale, shift, epsilon=self.eps))


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise OnwardError(f"{num_channels} channels do not divide into {num_groups} groups.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _scale_and_shift((num_channels,), affine=affine, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, self.weight)
        if x.shape[1] % self.num_groups:
            raise ShapeError(f"The channels of {x.value.type} do not divide into {self.num_groups} groups.")
        y = group_standardize(x.value, self.num_groups, self.eps)
        if self.weight is not None:
            y = y * per_channel(self.weight.value.astype(x.dtype), y)
        return Tensor(y if self.bias is None else y + per_channel(self.bias.value.astype(x.dtype), y))


def _as_shape(sizes: int | Sequence[int]) -> Shape:
    return tuple(int(size) for size in np.atleast_1d(sizes))


def _first_normalized_axis(x: Tensor, shape: Shape) -> int:
    if x.shape[-len(shape) :] != shape or not x.value.is_float:
        raise ShapeError(
            f"The input is {x.value.type}, but must be floats whose last axes are {list(shape)}."
        )
    return x.ndim - len(shape)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.weight, self.bias = _scale_and_shift(self.normalized_shape, affine=elementwise_affine, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        axis = _first_normalized_axis(x, self.normalized_shape)
        scale = _or_filled(self.weight, 1, x, self.normalized_shape)
        shift = None if self.bias is None else self.bias.value.astype(x.dtype)
        return Tensor(op.LayerNormalization(x.value, scale, shift, axis=axis, epsilon=self.eps))


class RMSNorm(Module):
    """Without `eps`, float32's machine epsilon is used."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.weight, _ = _scale_and_shift(self.normalized_shape, affine=elementwise_affine, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        axes = range(_first_normalized_axis(x, self.normalized_shape), x.ndim)
        y = rms_standardize(x.value, axes, float(np.finfo(np.float32).eps) if self.eps is None else self.eps)
        return Tensor(y if self.weight is None else y * self.weight.value.astype(x.dtype))
