"""Layers without weights, and losses, as functions."""

from collections.abc import Sequence
from typing import Any

from onward.frontend.nn.layers.activation import elu, gelu, leaky_relu, silu, softplus
from onward.frontend.nn.layers.attention import scaled_dot_product_attention
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.layers.embedding import one_hot
from onward.frontend.nn.layers.linear import linear
from onward.frontend.nn.layers.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool1d, MaxPool2d
from onward.frontend.nn.layers.resampling import interpolate, pad
from onward.frontend.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cosine_embedding_loss,
    cross_entropy,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    margin_ranking_loss,
    mse_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
    triplet_margin_loss,
)
from onward.frontend.tensor import Tensor

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "gaussian_nll_loss",
    "gelu",
    "huber_loss",
    "interpolate",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "poisson_nll_loss",
    "relu",
    "scaled_dot_product_attention",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "triplet_margin_loss",
]


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    return x.relu()


def softmax(x: Tensor, dim: int) -> Tensor:
    return x.softmax(dim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x.log_softmax(dim)


def logsigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)


def normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return x / x.norm(p, dim, keepdim=True).clamp(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)


def max_pool1d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return MaxPool1d(*args, **kwargs).forward(x)


def max_pool2d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return MaxPool2d(*args, **kwargs).forward(x)


def avg_pool2d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return AvgPool2d(*args, **kwargs).forward(x)


def adaptive_avg_pool2d(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    return AdaptiveAvgPool2d(output_size).forward(x)
