"""Cutting a graph at named tensors, and removing what no output needs."""

import difflib
from collections.abc import Sequence

import onnx_ir

from onward.errors import ModelError
from onward.frontend.imported.analysis.structure import inlined, live_nodes
from onward.frontend.imported.files.tensors import clone


def extract(model: onnx_ir.Model, names: Sequence[str]) -> onnx_ir.Model:
    """A copy that returns the named tensors. A node's name stands for its first output."""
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
    set_outputs(copy.graph, list(dict.fromkeys(found[name] for name in names)))
    return copy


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
