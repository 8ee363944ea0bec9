"""Queries on the graph of a model file, and the flat form of it that is analysed."""

from collections.abc import Iterable, Sequence

import onnx_ir
from onnx_ir.passes.common import InlinePass

from onward.errors import ModelError
from onward.frontend.imported.files.tensors import clone
from onward.frontend.nn.module import listed
from onward.ir.reading import Reader
from onward.ir.reading.opsets.loops import is_passed_on
from onward.ir.reading.reader import op_of

# These read the type or the shape of their operand, and none of its elements.
_READ_SHAPE_ONLY = frozenset({"EyeLike", "Shape", "Size"})


def inlined(model: onnx_ir.Model) -> onnx_ir.Model:
    """The model without local functions and loop-carried weights. It shares its tensors with `model`."""
    if not model.functions and not any(map(_carried_weights, model.graph.all_nodes())):
        return model
    flat = clone(model)
    for function in flat.functions.values():
        # ONNX lets the versions differ only where the ops are the same in both.
        for domain in function.opset_imports.keys() & flat.opset_imports.keys():
            function.opset_imports[domain] = flat.opset_imports[domain]
    try:
        InlinePass()(flat)
    except (ValueError, RuntimeError, KeyError) as error:
        raise ModelError(f"The model's local functions cannot be expanded: {error}") from None
    flat.functions.clear()
    for node in list(flat.graph.all_nodes()):  # outer Loops come first
        _stop_carrying(node, _carried_weights(node))
    return flat


def label_of(node: onnx_ir.Node) -> str:
    return node.name or next((str(output.name) for output in node.outputs if output.name), node.op_type)


def some(names: Iterable[str]) -> str:
    """A few of the names, for a message."""
    return listed({repr(name) for name in names}, most=3)


def operands(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    return [value for value in node.inputs if value is not None]


def operand(node: onnx_ir.Node, position: int) -> onnx_ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def made_by(value: onnx_ir.Value | None, *op_types: str) -> onnx_ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def origin(value: onnx_ir.Value, through: Sequence[str] = ("Identity", "Cast")) -> onnx_ir.Value:
    """The value that `value` was made from by a chain of the ops in `through`."""
    while node := made_by(value, *through):
        value = operands(node)[0]
    return value


def subgraphs(node: onnx_ir.Node) -> list[onnx_ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == onnx_ir.AttributeType.GRAPH]


def live_nodes(graph: onnx_ir.Graph, outputs: Sequence[onnx_ir.Value] | None = None) -> list[onnx_ir.Node]:
    """The nodes that the outputs need, in order, each followed by those of its subgraphs."""
    needed = Reader({}, {}).needed(graph, graph.outputs if outputs is None else outputs)
    return [each for node in needed for each in (node, *inner_nodes(node))]


def inner_nodes(node: onnx_ir.Node) -> list[onnx_ir.Node]:
    return [each for body in subgraphs(node) for each in body.all_nodes()]


def data_inputs(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """The inputs that a caller feeds: older files list their weights as inputs too."""
    return [value for value in graph.inputs if value.name not in graph.initializers]


def downstream(nodes: Iterable[onnx_ir.Node], sources: Iterable[onnx_ir.Value]) -> set[onnx_ir.Value]:
    """`sources` and the values whose elements depend on them, as all control flow is assumed to."""
    reached = set(sources)
    for node in nodes:
        bodies = subgraphs(node)
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        if bodies or (node.op_type not in _READ_SHAPE_ONLY and not reached.isdisjoint(read)):
            reached.update(node.outputs, *(body.inputs for body in bodies))
    return reached


def answering_outputs(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """The outputs. Those that depend on no input, such as a stored version number, come last."""
    data = downstream(live_nodes(graph), data_inputs(graph))
    return sorted(graph.outputs, key=lambda value: value not in data)


def tensor_names(graph: onnx_ir.Graph) -> set[str]:
    graphs = (graph, *graph.subgraphs())
    given = [value for each in graphs for value in (*each.inputs, *each.initializers.values())]
    return {str(value.name) for value in (*given, *(y for node in graph.all_nodes() for y in node.outputs))}


def _carried_weights(node: onnx_ir.Node) -> list[int]:
    """The indices of the stored floats that a Loop carries unchanged, as tf2onnx passes its weights."""
    attribute = node.attributes.get("body") if op_of(node) == "Loop" else None
    if attribute is None or attribute.type != onnx_ir.AttributeType.GRAPH or attribute.is_ref():
        return []
    body = attribute.as_graph()
    carried = zip(node.inputs[2:], node.outputs, body.outputs[1:], strict=False)
    indices = [
        index
        for index, (given, last, _) in enumerate(carried)
        if _is_stored_float(given) and is_passed_on(body, index) and not last.is_graph_output()
        if not any(y is body.inputs[2 + index] for i, y in enumerate(body.outputs) if i != 1 + index)
    ]
    return indices if len(indices) < len(node.outputs) else []  # a node needs an output


def _stop_carrying(loop: onnx_ir.Node, indices: list[int]) -> None:
    """Makes the body read these weights from the outer graph."""
    if not indices or loop.graph is None:
        return
    body, inputs, outputs = loop.attributes["body"].as_graph(), list(loop.inputs), list(loop.outputs)
    for index in reversed(indices):
        weight, returned = inputs.pop(2 + index), body.outputs.pop(1 + index)
        assert weight is not None
        while (copy := returned.producer()) and not returned.uses() and not returned.is_graph_output():
            returned = operands(copy)[0]
            body.remove(copy, safe=True)
        body.inputs.pop(2 + index).replace_all_uses_with(weight)
        outputs.pop(index).replace_all_uses_with(weight)
    shorter = onnx_ir.Node("", "Loop", inputs, loop.attributes, num_outputs=len(outputs), name=loop.name)
    onnx_ir.convenience.replace_nodes_and_values(
        loop.graph, loop, [loop], [shorter], outputs, shorter.outputs
    )


def _is_stored_float(value: onnx_ir.Value | None) -> bool:
    tensor = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.dtype.is_floating_point()
