"""The rules of the ops that make up a neural network's layers."""

from onward.passes.autodiff.rules.nn import (
    activation,
    attention,
    convolution,
    loss,
    normalization,
    pooling,
    recurrent,
    resize,
    sampling,
)
