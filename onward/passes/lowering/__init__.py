"""Lowerings, chosen by target and shape. Importing a module registers its lowerings."""

from onward.passes.lowering import (
    attention,
    conv_transpose,
    convolution,
    cuda,
    normalization,
    pooling,
    recurrent,
    segments,
)
from onward.passes.lowering.engine import expand_own_ops, lower
from onward.passes.lowering.registry import STANDARD, Target

__all__ = [
    "STANDARD",
    "Target",
    "attention",
    "conv_transpose",
    "convolution",
    "cuda",
    "expand_own_ops",
    "lower",
    "normalization",
    "pooling",
    "recurrent",
    "segments",
]
