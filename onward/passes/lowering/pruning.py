"""Drops unread outputs from the ops that pay for each one: control flow and recurrent layers."""

from collections.abc import Iterable
from functools import partial

from onward.ir import Graph, Node, Value, ancestors, emit, placeholder
from onward.ir.bodies import bodies_of, graph_of
from onward.ir.control import carried_count
from onward.ir.ops.recurrent import FORWARD


def prune(graph: Graph) -> Graph:
    """Afterwards, every value that such an op saves, carries or captures has a reader."""
    if not any(node.op == FORWARD or "captured" in node.attrs for node in graph.nodes):
        return graph
    graph = graph.map_bodies(prune)
    while any(_has_unread_values(graph, node) for node in graph.nodes):
        graph = graph.rewrite(partial(_narrowed, graph)).map_bodies(prune)
    return graph


def _has_unread_values(graph: Graph, node: Node) -> bool:
    if node.op != FORWARD and "captured" not in node.attrs:
        return False
    inputs, outputs = _needed(graph, node)
    return len(inputs) < len(node.inputs) or len(outputs) < len(node.outputs)


def _needed(graph: Graph, node: Node) -> tuple[list[int], list[int]]:
    """The positions of the inputs and of the outputs that must stay."""
    outputs = {i for i, output in enumerate(node.outputs) if graph.uses(output)}
    if node.op == FORWARD:  # it saves all or nothing
        results = 1 + node.attrs["cell"].states
        count = results if max(outputs) < results else len(node.outputs)
        return list(range(len(node.inputs))), list(range(count))
    if node.op == "If":
        inputs = {i + 1 for body in bodies_of(node).values() for i in _read(body, outputs)}
        return [0, *sorted(inputs)], sorted(outputs)
    # A Loop and its body start with the trip count and the condition, which the body gives back first.
    first, shift = (2, 1) if node.op == "Loop" else (0, 0)
    carried = carried_count(node)
    while True:
        inputs = _read(node.attrs["body"], [*range(shift), *(i + shift for i in outputs)])
        fed_back = {i for i in range(carried) if first + i in inputs}
        if fed_back <= outputs:
            break
        outputs |= fed_back
    inputs |= {*range(first), *(first + i for i in outputs if i < carried)}
    if node.op == "Scan" and inputs.isdisjoint(range(carried, carried + node.attrs["num_scan_inputs"])):
        inputs.add(carried)  # one sequence must give the length
    return sorted(inputs), sorted(outputs)


def _read(body: Graph, positions: Iterable[int]) -> set[int]:
    """The positions of the inputs on which these outputs depend."""
    outputs = list(body.outputs.values())
    results = [outputs[i] for i in positions]
    read = {*results, *(operand for node in ancestors(results) for operand in node.operands)}
    return {i for i, value in enumerate(body.inputs.values()) if value in read}


def _narrowed(graph: Graph, node: Node, operands: list[Value | None]) -> list[Value] | None:
    if not _has_unread_values(graph, node):
        return None
    inputs, outputs = _needed(graph, node)
    attrs = dict(node.attrs)
    body_inputs = [i - 1 for i in inputs[1:]] if node.op == "If" else inputs
    body_outputs = [0, *(i + 1 for i in outputs)] if node.op == "Loop" else outputs
    for name, body in bodies_of(node).items():
        formals, results = list(body.inputs.values()), list(body.outputs.values())
        attrs[name] = graph_of((formals[i] for i in body_inputs), (results[i] for i in body_outputs))
    if "captured" in attrs:
        attrs["captured"] = sum(i >= len(operands) - node.attrs["captured"] for i in inputs)
    if node.op == "Scan":
        carried = sum(i < carried_count(node) for i in outputs)
        attrs["num_scan_inputs"] = len(inputs) - carried - attrs["captured"]
        if "scan_input_directions" in attrs:
            attrs["scan_input_directions"] = [1] * attrs["num_scan_inputs"]
            attrs["scan_output_directions"] = [1] * (len(outputs) - carried) or None
    types = [node.outputs[i].type for i in outputs]
    kept = dict(zip(outputs, emit(node.op, [operands[i] for i in inputs], attrs, types=types), strict=True))
    return [kept[i] if i in kept else placeholder(output.type) for i, output in enumerate(node.outputs)]
