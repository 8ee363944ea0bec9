"""Attention over long sequences on the native target."""

from onward.passes.native.attention import kernels
from onward.passes.native.attention.matching import fuse_attention

__all__ = ["fuse_attention", "kernels"]
