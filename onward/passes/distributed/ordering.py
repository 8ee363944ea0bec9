"""Fixes the order of a step's collectives, before any pass that looks at shapes."""

from collections.abc import Collection, Sequence

from onward.errors import UnsupportedError
from onward.ir import Graph, Node, Value, emit, full
from onward.ir.bodies import bodies_of, nested_nodes
from onward.ir.graph import NEXT
from onward.ir.ops.collectives import CONTRIBUTION, SUM, is_collective

# The prefix of outputs that keep unread collectives alive, since the other ranks wait for them.
KEPT = f"{NEXT}collective/"


def order_collectives(graph: Graph, feeds: Collection[str], *, idle: bool) -> Graph:
    """Gives each collective an attribute `order` that all ranks share. No later pass drops or merges one.

    An `idle` rank has no rows, and traced the step on dummy ones. It is made to add zeros and read no feed.
    """
    for node in nested_nodes(graph):
        if any(is_collective(inner) for body in bodies_of(node).values() for inner in body.nodes):
            raise UnsupportedError(
                f"A BatchNorm inside {node.op} cannot be synchronised. Freeze it, or leave out "
                "--sync-batchnorm."
            )
    order = {node: position for position, node in enumerate(_in_order(graph))}
    kept: dict[str, Value] = {}

    def rule(node: Node, inputs: list[Value | None]) -> Value | Sequence[Value] | None:
        if idle and node.op in (SUM, CONTRIBUTION):
            inputs = [full(node.outputs[0].type, 0)]
        if node.op == CONTRIBUTION:
            return inputs[0]
        if node not in order:
            return None
        attrs = {**node.attrs, "order": order[node]}
        outputs = emit(node.op, inputs, attrs, types=[output.type for output in node.outputs])
        kept[f"{KEPT}{order[node]}"] = outputs[0]
        return outputs

    graph = graph.rewrite(rule)
    graph = _without_own_statistics(graph, feeds) if idle else graph
    return Graph(graph.inputs, graph.outputs | kept)


def describe_collectives(graph: Graph) -> list[str]:
    """A description of each collective, which must be equal on all ranks."""
    nodes = sorted(filter(is_collective, graph.nodes), key=lambda node: node.attrs["order"])
    return [repr(node) for node in nodes]


def _in_order(graph: Graph) -> list[Node]:
    """Small sums keep their traced order. Each bucket follows the last small sum that it depends on."""
    needs: dict[Node | None, int] = {None: -1}
    keys: dict[Node, tuple[int, int]] = {}
    latest = -1
    for node in graph.nodes:
        needs[node] = max((needs[operand.node] for operand in node.operands), default=-1)
        if node.op == SUM:
            needs[node] = node.serial
            keys[node] = node.serial, node.serial
        elif is_collective(node):
            latest = max(latest, needs[node])
            keys[node] = latest, node.serial
    return sorted(keys, key=keys.__getitem__)


def _without_own_statistics(graph: Graph, feeds: Collection[str]) -> Graph:
    """Drops the state updates that depend on the dummy rows, such as running statistics."""
    tainted = {graph.inputs[name] for name in feeds}
    for node in graph.nodes:
        if not node.outputs[0].static and not tainted.isdisjoint(node.operands):
            tainted.update(node.outputs)
    outputs = graph.outputs.items()
    return Graph(graph.inputs, {n: v for n, v in outputs if not (n.startswith(NEXT) and v in tainted)})
