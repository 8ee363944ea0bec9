"""Recognises quantised weights, and the scales and zero points that go with them."""

from collections.abc import Container, Sequence

import onnx_ir
from onnx_ir.convenience import get_const_tensor

from onward.frontend.imported.analysis.structure import made_by, operands, origin
from onward.frontend.imported.analysis.tables import is_whole
from onward.frontend.imported.analysis.uses import VIEWS

_INTEGER_LAYERS = ("ConvInteger", "MatMulInteger", "MatMulInteger16")
ROUNDING = ("DynamicQuantizeLinear", "QuantizeLinear")
_CODE_TYPES = frozenset(onnx_ir.DataType[name] for name in ("INT4", "UINT4", "INT8", "UINT8"))


def is_quantized(nodes: Sequence[onnx_ir.Node]) -> bool:
    """Whether layers read weights that are stored as small integers."""
    return any(_is_quantized_matrix(value) for node in nodes for value in operands(node))


def scales_and_zero_points(
    nodes: Sequence[onnx_ir.Node], data: Container[onnx_ir.Value]
) -> set[onnx_ir.Value]:
    """Also finds those that are applied by Mul, Add and the like, which would otherwise look learned."""
    codes: set[onnx_ir.Value] = set()  # quantised values that have not been scaled yet
    found: set[onnx_ir.Value] = set()
    for node in nodes:
        inputs = operands(node)
        coded = [value in codes or _is_quantized_matrix(value) for value in inputs]
        if node.op_type in (*ROUNDING, "DequantizeLinear"):
            found.update(inputs[1:])
        if node.op_type in (*_INTEGER_LAYERS, *ROUNDING) or _rounds_a_quotient(node):
            codes.add(node.outputs[0])
        elif node.op_type in ("Add", "Div", "Mul", "Sub") and any(coded):
            other = inputs[coded[0]]
            if node.op_type != "Add" or _is_zero_point(other):
                found.add(other)
                codes.update(node.outputs if node.op_type in ("Add", "Sub") else ())
        elif node.op_type in (*VIEWS, "Clip", "Gather") and coded[0]:
            codes.add(node.outputs[0])
    # The scale of an integer matmul is that of its weight times that of its input.
    for node in reversed(nodes):
        if node.op_type in (*VIEWS, "Mul") and node.outputs[0] in found and _is_scale(node, data):
            found.update(operands(node)[: 2 if node.op_type == "Mul" else 1])
    return {value for value in found if value not in data}


def _is_quantized_matrix(value: onnx_ir.Value) -> bool:
    """A matrix of small integers. A vector may be a table of anything, and a mask holds 0 and 1."""
    stored = get_const_tensor(value)
    if stored is None or stored.dtype not in _CODE_TYPES or len(stored.shape) < 2:
        return False
    return not set(stored.numpy().flat[:4096].tolist()) <= {0, 1}


def _is_zero_point(value: onnx_ir.Value) -> bool:
    """Whether it looks like a zero point and not like a bias."""
    stored = get_const_tensor(value)
    return stored is not None and is_whole(stored.numpy()) and bool(stored.numpy().any())


def _rounds_a_quotient(node: onnx_ir.Node) -> bool:
    """Quantisation that is spelled out, as `round(x / scale + zero_point)`."""
    return node.op_type == "Round" and made_by(origin(operands(node)[0], ("Add", "Clip")), "Div") is not None


def _is_scale(node: onnx_ir.Node, data: Container[onnx_ir.Value]) -> bool:
    return all(value not in data or made_by(value, "DynamicQuantizeLinear") for value in operands(node))
