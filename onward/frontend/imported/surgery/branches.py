"""Adapters that stay in a file as float matmuls beside their layers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir

from onward.frontend.imported.analysis.weights import Weight, stored_values
from onward.frontend.imported.quantized.grid import PackedGrid
from onward.frontend.imported.surgery.editing import Editor
from onward.frontend.imported.surgery.lora import LowRank
from onward.ir import Array, DType

FACTORS = ".lora_A", ".lora_B"


class Factors(NamedTuple):
    """The branch of the weight `name` is `x @ a @ b`."""

    name: str
    a: Array
    b: Array

    @classmethod
    def of(cls, name: str, a: Array, b: Array, dtype: DType) -> "Factors":
        return cls(name, a.T.astype(dtype, order="C"), b.T.astype(dtype, order="C"))


def branches_of(weights: Iterable[Weight]) -> dict[int, Factors]:
    return {
        id(w.payload): Factors.of(w.name, low.a.numpy(), low.b.numpy() * low.scale, w.grid.scale.dtype)
        for w in weights
        if w.grid and (low := branch_of(w))
    }


def branch_of(weight: Weight) -> LowRank | None:
    """The adapters of a weight that they are not merged into."""
    is_packed = isinstance(weight.grid, PackedGrid)
    return weight.holder if is_packed and isinstance(weight.holder, LowRank) else None


def with_branches(model: onnx_ir.Model, by_payload: Mapping[int, Factors]) -> onnx_ir.Model:
    """`by_payload` has the factors under the `id` of their weight's payload."""
    editor = Editor(model)
    for value, payload in list(stored_values(editor.graph)):
        if id(payload) not in by_payload:
            continue
        name, *factors = by_payload[id(payload)]
        a, b = (editor.weight(name + end, x) for end, x in zip(FACTORS, factors, strict=True))
        for layer in (
            node for node in value.consumers() if node.op_type in ("Gemm", "MatMul", "MatMulNBits")
        ):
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
