"""Adapters that stay in a file as float matmuls beside their layers."""

from collections.abc import Mapping

import numpy as np
import onnx_ir

from onward.frontend.imported.analysis.weights import Weight, stored_values
from onward.frontend.imported.quantized.grid import PackedGrid
from onward.frontend.imported.surgery.editing import Editor
from onward.frontend.imported.surgery.lora import LowRank


def branch_of(weight: Weight) -> LowRank | None:
    """The adapters of a weight that they are not merged into."""
    is_packed = isinstance(weight.grid, PackedGrid)
    return weight.holder if is_packed and isinstance(weight.holder, LowRank) else None


def with_branches(model: onnx_ir.Model, adapters: Mapping[Weight, LowRank]) -> onnx_ir.Model:
    editor = Editor(model)
    by_payload = {id(weight.payload): (weight, adapter) for weight, adapter in adapters.items()}
    for value, payload in list(stored_values(editor.graph)):
        if id(payload) not in by_payload:
            continue
        weight, adapter = by_payload[id(payload)]
        dtype = weight.grid.scale.dtype if weight.grid else weight.dtype
        factors = {"A": adapter.a.numpy().T, "B": adapter.b.numpy().T * np.float32(adapter.scale)}
        a, b = (editor.weight(f"{weight.name}.lora_{n}", x.astype(dtype)) for n, x in factors.items())
        for layer in (node for node in value.consumers() if "MatMul" in node.op_type):
            _add_branch(editor, layer, a, b)
    editor.graph.sort()
    return editor.finish()


def _add_branch(editor: Editor, layer: onnx_ir.Node, a: onnx_ir.Value, b: onnx_ir.Value) -> None:
    x, y = layer.inputs[0], layer.outputs[0]
    assert x is not None
    readers, name = list(y.uses()), str(y.name)
    change = editor.node("MatMul", [editor.node("MatMul", [x, a], f"{name}.lora_A"), b], f"{name}.lora_B")
    total = editor.node("Add", [y, change], f"{name}.base")
    y.name, total.name, total.type, total.shape = total.name, name, y.type, y.shape
    for node, position in readers:
        node.replace_input_with(position, total)
    for position, output in enumerate(editor.graph.outputs):
        editor.graph.outputs[position] = total if output is y else output
