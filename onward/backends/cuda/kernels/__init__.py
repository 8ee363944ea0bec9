"""Ops as Triton kernels and cuDNN calls. Importing a module registers its lowerings."""

from onward.backends.cuda.kernels.registry import lowering

__all__ = ["lowering"]
