"""Editing a file's graph: adding weights and nodes under free names, cutting it, and removing dead nodes."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir

from onward.errors import ModelError
from onward.frontend.imported.analysis.structure import inlined, live_nodes, tensor_names
from onward.frontend.imported.files.tensors import aligned, clone
from onward.frontend.trace import unused_name
from onward.ir import Array

_OLDEST_OPSET = 7


class Editor:
    def __init__(self, model: onnx_ir.Model) -> None:
        """Works on a copy, `model`, so that a failed change leaves nothing behind."""
        self.model = clone(model)
        self.graph = self.model.graph
        self._taken = tensor_names(self.graph) | {str(node.name) for node in self.graph.all_nodes()}
        self._new_weights: list[onnx_ir.Value] = []

    def weight(self, name: str, array: Array) -> onnx_ir.Value:
        """A new initializer. `finish` adds it, as the weight that it replaces may still have the name."""
        tensor = onnx_ir.Tensor(aligned(array), name=name)
        value = onnx_ir.val(name, tensor.dtype, tensor.shape.copy(), const_value=tensor)
        self._new_weights.append(value)
        return value

    def node(self, op: str, inputs: Sequence[onnx_ir.Value], name: str, **attrs: Any) -> onnx_ir.Value:
        opsets = self.model.opset_imports
        opsets[""] = max(opsets.get("", 0), _OLDEST_OPSET) if opsets.get("", 1) == 1 else opsets[""]
        output = onnx_ir.Value(name=unused_name(name, self._taken))
        label = unused_name(f"/head/{op}", self._taken)
        self._taken |= {str(output.name), label}
        self.graph.append(onnx_ir.node(op, inputs, attrs, outputs=[output], name=label))
        return output

    def mean(self, x: onnx_ir.Value, axes: Sequence[int], name: str) -> onnx_ir.Value:
        if self.model.opset_imports.get("", 0) < 18:
            return self.node("ReduceMean", [x], name, axes=list(axes), keepdims=0)
        stored_axes = self.weight(f"{name}_axes", np.array(axes, np.int64))
        return self.node("ReduceMean", [x, stored_axes], name, keepdims=0)

    def finish(self) -> onnx_ir.Model:
        taken = tensor_names(self.graph)
        for value in self._new_weights:
            if value.uses():
                value.name = unused_name(str(value.name), taken)
                taken.add(value.name)
                self.graph.register_initializer(value)
                if self.model.ir_version < 4:  # where every initializer is also an input
                    self.graph.inputs.append(value)
        return self.model


def extract(model: onnx_ir.Model, names: Sequence[str]) -> onnx_ir.Model:
    """A copy that returns the named tensors. A node's name stands for its first output."""
    copy, values = with_tensors(model, names)
    set_outputs(copy.graph, values)
    return copy


def with_tensors(model: onnx_ir.Model, names: Sequence[str]) -> tuple[onnx_ir.Model, list[onnx_ir.Value]]:
    """A copy, and the named tensors in it."""
    copy = clone(model)
    if not set(names) <= _values_by_name(copy.graph).keys():
        copy = inlined(copy)
    found = _values_by_name(copy.graph)
    if not names:
        raise ModelError("Name at least one tensor to cut the model at.")
    for name in names:
        if name not in found:
            close = ", ".join(map(repr, difflib.get_close_matches(str(name), found, cutoff=0.4)))
            advice = f"The closest are {close}." if close else "A viewer such as Netron shows their names."
            raise ModelError(f"The model's main graph has no tensor or node {name!r}. {advice}")
    return copy, list(dict.fromkeys(found[name] for name in names))


def set_outputs(graph: onnx_ir.Graph, outputs: Sequence[onnx_ir.Value]) -> None:
    """Also removes the nodes, weights and inputs that are left without use."""
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    remove_unused(graph)


def remove_unused(graph: onnx_ir.Graph, keep: Sequence[onnx_ir.Value] = ()) -> None:
    live = set(live_nodes(graph))
    dead = [node for node in graph.all_nodes() if node not in live]
    for node in dead:
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)
    graph.remove([node for node in dead if node.graph is graph])
    needed = {*graph.outputs, *keep}
    unused = {v for v in (*graph.inputs, *graph.initializers.values()) if not v.uses() and v not in needed}
    kept = [value for value in graph.inputs if value not in unused]
    graph.inputs.clear()
    graph.inputs.extend(kept)
    for value in unused:
        graph.initializers.pop(str(value.name), None)


def _values_by_name(graph: onnx_ir.Graph) -> dict[str, onnx_ir.Value]:
    by_node = {node.name: node.outputs[0] for node in graph if node.name and node.outputs}
    return by_node | {value.name: value for node in graph for value in node.outputs if value.name}
