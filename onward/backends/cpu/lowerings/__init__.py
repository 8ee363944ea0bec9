"""Lowers ops to calls of C kernels. Importing a module registers its lowerings."""

from onward.backends.cpu.lowerings import attention, convolution, lstm, pooling, segments
from onward.backends.cpu.lowerings.concat import lower_concats
from onward.backends.cpu.lowerings.matmul import lower_matmuls
from onward.backends.cpu.lowerings.registry import lowering
from onward.passes.fusion.loops import layer_norm

lowering.by_op |= layer_norm.lowering.by_op
