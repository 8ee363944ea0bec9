"""Unpacks quantised blocks by looking each byte up in a table of the numbers that it holds."""

import numpy as np

from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import DType, Node, Value, constant
from onward.ir.ops.indexing import resized
from onward.ir.ops.packed import UNPACK
from onward.ir.types import INT32


@lowering(UNPACK)
def _unpack(backend: Backend, node: Node, packed: Value, scales: Value, zeros: Value | None = None) -> Value:
    bits, (rows, columns) = node.attrs["bits"], node.outputs[0].shape
    blocks = scales.shape[1]
    levels = _integers(packed, bits, scales.dtype, 1 << (bits - 1) if zeros is None else 0)
    if zeros is not None:
        zeros = zeros if zeros.is_float else resized(_integers(zeros, bits, scales.dtype), 1, blocks)
        levels = levels - zeros.unsqueeze(2)
    return resized((levels * scales.unsqueeze(2)).reshape([rows, blocks * levels.shape[2]]), 1, columns)


def _integers(packed: Value, bits: int, dtype: DType, zero: int = 0) -> Value:
    """The integers along the last axis, less `zero`."""
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1) - zero
    levels = constant(table, dtype).take(packed.astype(INT32))
    return levels.reshape([*packed.shape[:-1], packed.shape[-1] * 8 // bits])
