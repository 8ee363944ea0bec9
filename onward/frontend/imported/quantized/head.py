"""Takes off a last layer that computes in integers, so that a float head can take its place."""

import onnx_ir

from onward.frontend.imported.analysis.structure import data_inputs, downstream, live_nodes, made_by, operands
from onward.frontend.imported.surgery.editing import Editor, set_outputs
from onward.frontend.imported.surgery.head import TAIL, main_output

# For each layer, where the scale and the zero point of its input are.
_LAYERS = {"QGemm": (1, 2), "QLinearMatMul": (1, 2), "QLinearConv": (1, 2), "MatMulIntegerToFloat": (2, 4)}
_FROM_FLOATS = ("DynamicQuantizeMatMul", "MatMulNBits", "MatMulBnb4")
_AFTER = TAIL | {"Add", "Mul", "QLinearAdd", "QLinearGlobalAveragePool", "QLinearSigmoid", "QLinearSoftmax"}


def without_integer_head(model: onnx_ir.Model) -> onnx_ir.Model | None:
    """The model up to the features that such a layer reads, as floats. None if it does not end in one."""
    if not any(
        node.op_type in (*_LAYERS, *_FROM_FLOATS) or "Integer" in node.op_type for node in model.graph
    ):
        return None
    editor = Editor(model)
    data = downstream(live_nodes(editor.graph), data_inputs(editor.graph))
    node = main_output(editor.graph).producer()
    while node and node.op_type in _AFTER:
        read = [value for value in operands(node) if value in data]
        if node.op_type in ("Add", "QLinearAdd") and len(read) > 1:  # a residual connection
            return None
        node = read[0].producer() if read else None
    if node is None:
        return None
    inputs = operands(node)
    if dynamic := made_by(inputs[0], "DynamicQuantizeLinear"):
        features = operands(dynamic)[0]
    elif node.op_type in _LAYERS:
        scaling = [inputs[position] for position in _LAYERS[node.op_type]]
        features = editor.node("DequantizeLinear", [inputs[0], *scaling], "head.features")
    elif node.op_type in _FROM_FLOATS:
        features = inputs[0]
    else:
        return None
    features.dtype = features.dtype or onnx_ir.DataType.FLOAT
    set_outputs(editor.graph, [features])
    return editor.finish()
