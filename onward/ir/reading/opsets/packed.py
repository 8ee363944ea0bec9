"""ONNX Runtime's ops on weights that are quantised in blocks, and packed several to a byte."""

import math

import numpy as np

from onward.errors import ShapeError, UnsupportedError
from onward.ir.builder import op
from onward.ir.ops.codes import TRAINED, as_float, is_computed
from onward.ir.ops.packed import unpack_blocks
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.schema import VIEWS
from onward.ir.types import FLOAT32, INT64, TensorType
from onward.ir.value import Value, constant, full

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
)


@importer("com.microsoft.MatMulNBits")
def _matmul_nbits(source: SourceNode, x: Value, packed: Value, scales: Value) -> Value:
    zeros, groups, bias = source.optionals(6)[3:]
    attrs = source.attrs
    if attrs.get("weight_prepacked"):
        raise UnsupportedError("MatMulNBits is not supported with weights that are prepacked for a GPU")
    if (matrix := _trained(packed)) is None:
        matrix = _matrix(source, packed, scales, zeros, (attrs["N"], attrs["K"]), groups)
    return x @ matrix.mT if bias is None else x @ matrix.mT + bias


@importer("com.microsoft.MatMulBnb4")
def _matmul_bnb4(source: SourceNode, x: Value, packed: Value, largest: Value) -> Value:
    """The format of bitsandbytes: indices into a table, the first in a byte's high bits."""
    attrs = source.attrs
    table = np.array(_NF4 if attrs["quant_type"] else [*_FP4, *(-level for level in _FP4)], np.float32)
    pairs = constant(np.stack([table.repeat(16), np.tile(table, 16)], axis=1))
    levels = pairs.take(packed.astype(INT64)).reshape([-1]).slice(0, 0, attrs["N"] * attrs["K"])
    scales = largest.astype(FLOAT32).take(np.arange(levels.size) // attrs["block_size"])
    matrix = (levels * scales).reshape((attrs["N"], attrs["K"])).astype(x.dtype)
    return x @ (matrix.mT if attrs.get("transB", 1) else matrix)


def _trained(packed: Value) -> Value | None:
    """The matrix itself, if it trains."""
    if (node := packed.made_by(TRAINED, *VIEWS)) is None:
        return None
    return node.operands[0] if node.op == TRAINED else _trained(node.operands[0])


def _matrix(
    source: SourceNode,
    packed: Value,
    scales: Value,
    zeros: Value | None,
    shape: tuple[int, int],
    groups: Value | None = None,
) -> Value:
    """`groups` gives the block whose scale and zero point each column takes."""
    rows, columns = shape
    bits, size = source.attrs.get("bits", 4), source.attrs.get("block_size", 128)
    if bits not in (2, 4, 8) or size < 1 or size * bits % 8:
        raise UnsupportedError(f"blocks of {size} integers of {bits} bits are not supported")
    blocks = -(-columns // size)
    packed = _shaped(packed, "weight", rows, blocks, size * bits // 8)
    scales = _shaped(scales, "scales", rows, blocks)
    if zeros is not None:
        zeros = _shaped(zeros, "zero points", rows, blocks if zeros.is_float else -(-blocks * bits // 8))
    if groups is None:
        return unpack_blocks(packed, scales, zeros, bits=bits, block_size=size, columns=columns)

    def centred(x: Value, count: int) -> Value:
        ones = full(TensorType(scales.dtype, x.shape[:2]), 1)
        return unpack_blocks(x, ones, None, bits=bits, block_size=x.shape[2] * 8 // bits, columns=count)

    levels, groups = centred(packed, columns), groups.slice(0, 0, columns)
    if zeros is not None:
        zeros = zeros - (1 << bits - 1) if zeros.is_float else centred(zeros.unsqueeze(1), blocks)
        levels = levels - zeros.take(groups, 1)
    return levels * scales.take(groups, 1)


def _shaped(x: Value, what: str, *shape: int) -> Value:
    if x.size != math.prod(shape):
        raise ShapeError(f"the {what} should be {list(shape)} by the node's attributes, not {list(x.shape)}")
    return x.reshape(shape)


@importer("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    source: SourceNode, table: Value, ids: Value, scales: Value, zeros: Value | None = None
) -> Value:
    """Unpacks only the rows that it takes. An index that is out of range gives zeros."""
    attrs = source.attrs
    axis, along = attrs.get("gather_axis", 0) % table.ndim, attrs.get("quantize_axis", 1) % table.ndim
    count, size = table.shape[axis], attrs.get("block_size", 128) or table.shape[along]
    ids = ids.astype(INT64)
    places = op.Mod(ids, count)
    if table.dtype == np.uint8:
        if axis or along != table.ndim - 1:
            raise UnsupportedError("a uint8 table must be gathered on its first axis, in blocks on its last")
        matrix = _trained(table)
        taken = _packed_rows(source, table, places, scales, zeros) if matrix is None else matrix.take(places)
    else:
        is_whole = table.static or is_computed(table)
        taken = as_float(table).take(places, axis) if is_whole else as_float(table.take(places, axis))
        blocks = constant(np.arange(table.shape[along]) // size)

        def spread(x: Value) -> Value:
            x = x.expand([n if i == along else table.shape[i] for i, n in enumerate(x.shape)])
            if axis == along:
                return x.take(places / size, axis)
            return x.take(places, axis).take(blocks, along + (ids.ndim - 1) * (along > axis))

        taken = (taken if zeros is None else taken - spread(as_float(zeros))) * spread(scales.astype(FLOAT32))
    valid = (ids >= -count) & (ids < count)
    return taken.astype(scales.dtype).masked(valid.reshape(ids.shape + (1,) * (table.ndim - 1 - axis)))


def _packed_rows(source: SourceNode, table: Value, ids: Value, scales: Value, zeros: Value | None) -> Value:
    bits, size = source.attrs.get("bits", 4), source.attrs.get("block_size", 128)
    columns, rows = table.shape[-1] * 8 // bits, ids.size * math.prod(table.shape[1:-1])
    taken = table.take(ids)
    if spare := -columns % size * bits // 8:  # the last block is not filled up, as MatMulNBits has it
        taken = taken.take(np.minimum(np.arange(table.shape[-1] + spare), table.shape[-1] - 1), -1)
    zeros = None if zeros is None else zeros.take(ids)
    matrix = _matrix(source, taken, scales.take(ids), zeros, (rows, columns))
    return matrix.reshape([*ids.shape, *table.shape[1:-1], columns])
