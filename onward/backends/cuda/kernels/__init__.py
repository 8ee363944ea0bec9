"""Ops as Triton kernels and cuDNN calls. Importing a module registers its lowerings."""

from onward.backends.cuda.kernels import attention, convolution, embedding, lstm, normalization, pooling
from onward.backends.cuda.kernels.registry import lowering
from onward.passes.fusion.loops import layer_norm

__all__ = ["lowering"]

lowering.by_op |= layer_norm.lowering.by_op
