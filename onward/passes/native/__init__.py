"""The passes of the native target. Importing a module registers its lowerings."""

from onward.passes.native import convolution, lstm, normalization, pooling, segments
from onward.passes.native.attention import fuse_attention
from onward.passes.native.concat import lower_concats
from onward.passes.native.loops import fuse_loops
from onward.passes.native.products import lower_products

__all__ = [
    "convolution",
    "fuse_attention",
    "fuse_loops",
    "lower_concats",
    "lower_products",
    "lstm",
    "normalization",
    "pooling",
    "segments",
]
