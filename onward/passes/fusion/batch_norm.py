"""Fuses a training BatchNorm with the residual add and the ReLU after it. Runs before autodiff."""

from typing import NamedTuple

from onward.ir import Graph, Node, Value, replay, scope
from onward.ir.ops.normalization import BATCH_NORM, training_batch_norm


class _Tail(NamedTuple):
    """What follows a BatchNorm: an Add of `residual`, if there is one, and `relu`."""

    residual: Value | None
    relu: Node


def fuse_batch_norms(graph: Graph) -> Graph:
    """After: no ReLU is the only reader of a training BatchNorm, be it directly or through an Add."""
    tails = dict(filter(None, (_match(graph, node) for node in graph.nodes if node.op == "Relu")))
    if not tails:
        return graph
    turns = _turns(graph, tails)
    new: dict[Value, Value] = {}
    for node in sorted(graph.nodes, key=turns.__getitem__):
        if node.outputs[0] in new:  # a ReLU that was fused
            continue
        with scope(node.scope):
            tail = tails.get(node)
            if tail and (tail.residual is None or turns.get(tail.residual.node, -1) < turns[node]):
                x, scale, bias = (new.get(value, value) for value in node.operands)
                residual = None if tail.residual is None else new.get(tail.residual, tail.residual)
                outputs = training_batch_norm(x, scale, bias, residual, **{**node.attrs, "relu": True})
                new[tail.relu.outputs[0]] = outputs[0]
            else:
                outputs = replay(node, [None if v is None else new.get(v, v) for v in node.inputs])
        new.update(zip(node.outputs, outputs, strict=True))
    return Graph(graph.inputs, {name: new.get(value, value) for name, value in graph.outputs.items()})


def _match(graph: Graph, relu: Node) -> tuple[Node, _Tail] | None:
    (x,) = relu.operands
    options: list[tuple[Value, Value | None]] = [(x, None)]
    if (add := x.made_by("Add")) and graph.uses(x) == 1:
        a, b = add.operands
        options = [(a, b), (b, a)] if a.type == b.type else []
    for y, residual in options:
        norm = y.made_by(BATCH_NORM)
        plain = norm and len(norm.inputs) == 3 and not norm.attrs["relu"]
        if norm and plain and y is norm.outputs[0] and graph.uses(y) == 1:
            return norm, _Tail(residual, relu)
    return None


def _turns(graph: Graph, tails: dict[Node, _Tail]) -> dict[Node | None, int]:
    """A fused op waits for its residual: it runs where its ReLU did, and its statistics' readers wait too."""
    turns: dict[Node | None, int] = {}
    for node in graph.nodes:
        own = tails[node].relu.serial if node in tails else node.serial
        turns[node] = max([own, *(turns.get(operand.node, -1) for operand in node.operands)])
    return turns
