"""Layers without weights, as functions."""

from onward.frontend.nn.layers.activation import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsigmoid,
    relu,
    silu,
    softmax,
    softplus,
)
from onward.frontend.nn.layers.attention import scaled_dot_product_attention
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.layers.embedding import one_hot
from onward.frontend.nn.layers.linear import linear
from onward.frontend.nn.layers.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool1d, max_pool2d
from onward.frontend.nn.layers.resampling import interpolate, pad
from onward.frontend.nn.layers.similarity import cosine_similarity, normalize

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "cosine_similarity",
    "dropout",
    "elu",
    "gelu",
    "interpolate",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_pool1d",
    "max_pool2d",
    "normalize",
    "one_hot",
    "pad",
    "relu",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "softplus",
]
