"""The file as it came, with the current weights and in inference mode."""

import onnx_ir

from onward.frontend.imported.analysis.analysis import Analysis
from onward.frontend.imported.analysis.randomness import find_drops
from onward.frontend.imported.analysis.structure import data_inputs, operand, origin
from onward.frontend.imported.files.tensors import Payload, all_graphs, clone, replace_payloads
from onward.frontend.imported.surgery.cutting import remove_unused


def with_current_weights(file: Analysis) -> onnx_ir.Model:
    weights = {id(weight.payload): weight for weight in file.weights if weight.holder is not None}

    def renewed(payload: Payload) -> Payload:
        if id(payload) not in weights:
            return payload
        elements = weights[id(payload)].current()
        if not hasattr(payload, "dtype"):
            return tuple(elements.tolist())
        return onnx_ir.Tensor(
            elements,
            name=payload.name,
            doc_string=payload.doc_string,
            metadata_props=dict(payload.metadata_props),
        )

    model = clone(file.model if file.drops else file.original)
    _remove_drops(model.graph)
    replace_payloads(model, renewed)
    for graph in all_graphs(model):
        for node in list(graph):
            if node.op_type == "Dropout":
                _rest_dropout(node, graph)
            elif node.op_type == "BatchNormalization":
                _rest_batch_norm(node)
    return model


def _remove_drops(graph: onnx_ir.Graph) -> None:
    drops = find_drops(graph)
    for node, drop in drops.items():
        node.op_type = "Identity"
        node.resize_inputs(1)
        node.replace_input_with(0, drop.x)
    if drops:
        remove_unused(graph, keep=data_inputs(graph))


def _rest_dropout(node: onnx_ir.Node, graph: onnx_ir.Graph) -> None:
    """A switch that the caller feeds is part of the interface, and stays."""
    switch = operand(node, 2)
    stored = None if switch is None else onnx_ir.convenience.get_const_tensor(origin(switch))
    if switch is None or stored is None or not stored.numpy().any():
        return
    node.resize_inputs(2)
    if not switch.uses() and not switch.is_graph_output() and not switch.is_graph_input():
        if (maker := switch.producer()) is not None and maker.graph is graph:
            graph.remove(maker)
        graph.initializers.pop(str(switch.name), None)


def _rest_batch_norm(node: onnx_ir.Node) -> None:
    if len(node.outputs) > 1 and not any(out.uses() or out.is_graph_output() for out in node.outputs[1:]):
        node.resize_outputs(1)
    if len(node.outputs) == 1 and "training_mode" in node.attributes:
        node.attributes["training_mode"] = onnx_ir.AttrInt64("training_mode", 0)
