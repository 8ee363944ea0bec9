"""Finds the stored integers that are a layer's weights, with their scales and zero points."""

from contextlib import suppress

import numpy as np
import onnx_ir
from onnx_ir.convenience import get_const_tensor

from onward.frontend.imported.analysis import tables
from onward.frontend.imported.analysis.structure import made_by, operand, operands
from onward.frontend.imported.analysis.uses import Kind, Uses
from onward.frontend.imported.quantized.grid import Grid, PackedGrid
from onward.ir import Array

# By op and input: the inputs whose product is the scale, that of the zero point, and the axis of channels.
_PLACES: dict[tuple[str, int], tuple[tuple[int, ...], int | None, int]] = {
    ("QLinearConv", 3): ((4,), 5, 0),
    ("QLinearConv", 8): ((1, 4), None, 0),
    ("QLinearMatMul", 3): ((4,), 5, -1),
    ("QLinearMatMul", 0): ((1,), 2, -2),
    ("QGemm", 3): ((4,), 5, -1),
    ("QGemm", 6): ((1, 4), None, -1),
    ("QLinearAdd", 0): ((1,), 2, -1),
    ("QLinearAdd", 3): ((4,), 5, -1),
    ("QAttention", 1): ((4,), 7, -1),
    ("DynamicQuantizeMatMul", 1): ((2,), 3, -1),
    ("MatMulIntegerToFloat", 1): ((3,), 5, -1),
    ("DynamicQuantizeLSTM", 1): ((8,), 9, -1),
    ("DynamicQuantizeLSTM", 2): ((10,), 11, -1),
    ("MatMulInteger", 0): ((), 2, -2),
    ("MatMulInteger", 1): ((), 3, -1),
    ("ConvInteger", 1): ((), 3, 0),
    **{("QEmbedLayerNormalization", n): ((n + 6,), n + 11, -1) for n in range(2, 7)},
}
_PACKED = (("MatMulNBits", 1), ("GatherBlockQuantized", 0))
_VIEWS = ("Identity", "Reshape", "Transpose", "Gather")


class _NotStoredError(Exception):
    """A scale or a zero point is computed."""


def grid_of(value: onnx_ir.Value, uses: Uses) -> Grid | None:
    """None unless `value` is the quantised weight or bias of a layer."""
    readers = _readers(value)
    if not readers or value.const_value is None or "INT" not in value.const_value.dtype.name:
        return None
    # A node that does not fit its operands is reported when it is read.
    with suppress(_NotStoredError, KeyError, ValueError):
        if all((node.op_type, position) in _PACKED for node, position, _ in readers):
            return _in_blocks(
                _stored(value), min((n for n, *_ in readers), key=lambda n: n.op_type[0] == "G")
            )
        for node, position, path in readers:
            grid = _read_by(value, node, position, uses, is_table="Gather" in path)
            if grid and (not path or grid.scale.size == grid.zero.size == 1):
                return grid
    return None


def _readers(
    value: onnx_ir.Value, path: tuple[str, ...] = ()
) -> list[tuple[onnx_ir.Node, int, tuple[str, ...]]]:
    """The nodes that read it, each with the views that lie between."""
    found = []
    for node, position in value.uses():
        is_view = node.op_type in _VIEWS and position == 0
        found += _readers(node.outputs[0], (*path, node.op_type)) if is_view else [(node, position, path)]
    return found


def _read_by(
    value: onnx_ir.Value, node: onnx_ir.Node, position: int, uses: Uses, *, is_table: bool
) -> Grid | None:
    attributes, stored = node.attributes, _stored(value)
    if (node.op_type, position) == ("DequantizeLinear", 0):
        scales, zero_at, axis = (1,), 2, attributes.get_int("axis", 1)
        use = uses.of(node.outputs[0])
        is_weight, reader = is_table or bool(use and use.kind == Kind.LAYER), use.node if use else None
    elif (node.op_type, position) in _PLACES:
        scales, zero_at, axis = _PLACES[node.op_type, position]  # type: ignore[assignment]
        axis = 0 if position == 3 and attributes.get_int("transB") else axis
        is_weight, reader = "Add" not in node.op_type, node
    else:
        return None
    is_added = reader is not None and "Add" in reader.op_type
    is_bias = is_added and tables.is_vector(stored) and not tables.is_uniform(stored)
    if not (is_weight or is_bias):
        return None
    scale = (
        np.prod(np.broadcast_arrays(*(_stored(operand(node, n)) for n in scales)), 0)
        if scales
        else _later_scale(node, position)
    )
    given = None if zero_at is None else operand(node, zero_at)
    zero = np.zeros(()) if given is None else _stored(given)
    if block := attributes.get_int("block_size", 0):
        return Grid(stored, scale, zero, axis, block)
    return Grid(stored, _along(scale, stored, axis), _along(zero, stored, axis))


def _later_scale(layer: onnx_ir.Node, position: int) -> Array:
    """An integer layer's result is cast, and multiplied by the scales of its input and its weight."""
    value = layer.outputs[0]
    while (readers := value.consumers()) and readers[0].op_type in ("Add", "Cast"):
        value = readers[0].outputs[0]
    factors = [each for each in operands(readers[0]) if each is not value] if readers else []
    if not (factors and readers[0].op_type == "Mul" and (product := made_by(factors[0], "Mul"))):
        raise _NotStoredError
    known = [_stored(each) for each in operands(product) if get_const_tensor(each) is not None]
    if not known:
        raise _NotStoredError
    return known[-position].reshape(-1)


def _along(per_channel: Array, stored: Array, axis: int) -> Array:
    if per_channel.size == 1:
        return per_channel.reshape(())
    if stored.ndim == 3 and axis == -1 and len(per_channel) == len(stored):  # the directions of an LSTM
        return per_channel.reshape(len(stored), 1, -1)
    return per_channel.reshape([stored.shape[axis], *[1] * (stored.ndim - 1 - axis % stored.ndim)])


def _in_blocks(stored: Array, node: onnx_ir.Node) -> Grid | None:
    attributes, scale, given = node.attributes, _stored(operand(node, 2)), operand(node, 3)
    bits, block = attributes.get_int("bits", 4), attributes.get_int("block_size", 128)
    if stored.dtype != np.uint8:
        zero = np.zeros(()) if given is None else _stored(given)
        return Grid(stored, scale, zero, attributes.get_int("quantize_axis", 1), block)
    if operand(node, 4) is not None or bits not in (2, 4, 8) or (node.op_type[0] == "G" and scale.ndim != 2):
        return None
    rows = attributes["N"].as_int() if node.op_type == "MatMulNBits" else len(scale)
    columns = attributes.get_int("K") or stored.size // rows * 8 // bits
    zero = np.array(2.0 ** (bits - 1)) if given is None else _stored(given).reshape(rows, -1)
    return PackedGrid(stored, scale.reshape(rows, -1), zero, 1, block, bits=bits, columns=columns)


def _stored(value: onnx_ir.Value | None) -> Array:
    if value is None or (tensor := get_const_tensor(value)) is None:
        raise _NotStoredError
    return np.asarray(tensor.numpy())
