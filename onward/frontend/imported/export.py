"""An imported model for export: its original graph, with the current weights and in inference mode."""

import onnx_ir

from onward.frontend.imported.analysis.randomness import find_drops
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import data_inputs, operand, origin
from onward.frontend.imported.files.tensors import Payload, all_graphs, clone, description, replace_payloads
from onward.frontend.imported.surgery.branches import branches_of, with_branches
from onward.frontend.imported.surgery.editing import remove_unused


def with_current_weights(file: Analysis) -> onnx_ir.Model:
    branched = branches_of(file.weights)
    weights = {
        id(w.payload): w for w in file.weights if w.holder is not None and id(w.payload) not in branched
    }

    def updated(payload: Payload) -> Payload:
        if id(payload) not in weights:
            return payload
        current = weights[id(payload)].current
        if not hasattr(payload, "dtype"):
            return tuple(current().tolist())
        # Lazy, so that a weight is merged with its adapters or converted only while it is being written.
        return onnx_ir.LazyTensor(lambda: onnx_ir.Tensor(current()), **description(payload))

    model = clone(file.model if file.drops else file.original)
    model = with_branches(model, branched) if branched else model
    _remove_stochastic_depth(model.graph)
    replace_payloads(model, updated)
    for graph in all_graphs(model):
        for node in list(graph):
            if node.op_type == "Dropout":
                _switch_off_dropout(node, graph)
            elif node.op_type == "BatchNormalization":
                _use_running_statistics(node)
    return model


def _remove_stochastic_depth(graph: onnx_ir.Graph) -> None:
    drops = find_drops(graph)
    for node, drop in drops.items():
        node.op_type = "Identity"
        node.resize_inputs(1)
        node.replace_input_with(0, drop.x)
    if drops:
        remove_unused(graph, keep=data_inputs(graph))


def _switch_off_dropout(node: onnx_ir.Node, graph: onnx_ir.Graph) -> None:
    """Removes a constant `training_mode` input. One that the caller feeds is part of the interface."""
    switch = operand(node, 2)
    stored = None if switch is None else onnx_ir.convenience.get_const_tensor(origin(switch))
    if switch is None or stored is None or not stored.numpy().any():
        return
    node.resize_inputs(2)
    if not switch.uses() and not switch.is_graph_output() and not switch.is_graph_input():
        if (maker := switch.producer()) is not None and maker.graph is graph:
            graph.remove(maker)
        graph.initializers.pop(str(switch.name), None)


def _use_running_statistics(node: onnx_ir.Node) -> None:
    if len(node.outputs) > 1 and not any(out.uses() or out.is_graph_output() for out in node.outputs[1:]):
        node.resize_outputs(1)
    if len(node.outputs) == 1 and "training_mode" in node.attributes:
        node.attributes["training_mode"] = onnx_ir.AttrInt64("training_mode", 0)
