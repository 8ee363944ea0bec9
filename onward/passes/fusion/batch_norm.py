"""Fuses a training BatchNorm with the residual add and the ReLU after it. Runs before autodiff."""

from onward.ir import Graph, Node, Value, replay, scope
from onward.ir.ops.normalization import BATCH_NORM, training_batch_norm
from onward.passes.patterns import AnyOf, Match, Op

_NORM = Op(BATCH_NORM, "_", "_", "_", name="y", single_use=True)  # with three operands, so no residual yet
_NORM_THEN_RELU = Op("Relu", AnyOf(_NORM, Op("Add", _NORM, "residual", single_use=True)), name="relu")


def fuse_batch_norms(graph: Graph) -> Graph:
    """Afterwards, no ReLU is the only reader of a training BatchNorm, directly or through an Add."""
    matches = (_match(graph, node) for node in graph.nodes if node.op == "Relu")
    tails = {found.node("y"): found for found in matches if found}
    if not tails:
        return graph
    positions = _positions(graph, tails)
    new: dict[Value, Value] = {}
    for node in sorted(graph.nodes, key=positions.__getitem__):
        if node.outputs[0] in new:  # a ReLU that was fused
            continue
        residual = tails[node].get("residual") if node in tails else None
        with scope(node.scope):
            if node in tails and (residual is None or positions.get(residual.node, -1) < positions[node]):
                x, scale, bias = (new.get(value, value) for value in node.operands)
                residual = None if residual is None else new.get(residual, residual)
                outputs = training_batch_norm(x, scale, bias, residual, **{**node.attrs, "relu": True})
                new[tails[node]["relu"]] = outputs[0]
            else:
                outputs = replay(node, [None if v is None else new.get(v, v) for v in node.inputs])
        new.update(zip(node.outputs, outputs, strict=True))
    return Graph(graph.inputs, {name: new.get(value, value) for name, value in graph.outputs.items()})


def _match(graph: Graph, node: Node) -> Match | None:
    for found in _NORM_THEN_RELU.matches(node.outputs[0], graph):
        norm, residual = found.node("y"), found.get("residual")
        is_plain = found["y"] is norm.outputs[0] and not norm.attrs["relu"]
        if is_plain and (residual is None or residual.type == found["y"].type):
            return found
    return None


def _positions(graph: Graph, tails: dict[Node, Match]) -> dict[Node | None, int]:
    """A sort key for the new order. A fused op moves down to its ReLU, and so do its statistics' readers."""
    positions: dict[Node | None, int] = {}
    for node in graph.nodes:
        own = tails[node].node("relu").serial if node in tails else node.serial
        positions[node] = max([own, *(positions.get(operand.node, -1) for operand in node.operands)])
    return positions
