"""Which kernels share one node. ONNX Runtime takes microseconds for each, as long as a small kernel runs."""

from collections.abc import Iterator
from typing import NamedTuple

from onward.ir import Graph, Node, Value
from onward.ir.ops.kernel import KERNEL

# Of all results in a bundle. They then stay in a core's cache, though none takes the place of another.
_MOST_BYTES = 3 << 19


class Bundle(NamedTuple):
    nodes: list[Node]  # in the order in which they run
    inputs: list[Value]
    outputs: list[Value]
    inner: list[Value]  # results that nothing outside reads


def bundled(graph: Graph, *, apart: bool = False) -> Iterator[Bundle | Node]:
    """The graph's nodes in their order, with every kernel in a bundle. `apart` gives each its own."""
    returned = set(graph.outputs.values())
    for nodes in _runs(graph, 0 if apart else _MOST_BYTES):
        if nodes[0].op != KERNEL:
            yield nodes[0]
            continue
        members, made = set(nodes), [y for node in nodes for y in node.outputs]
        inputs = dict.fromkeys(x for node in nodes for x in node.operands if x.node not in members)
        leaves = {
            y: len(nodes) == 1 or y in returned or not members.issuperset(graph.readers[y]) for y in made
        }
        yield Bundle(nodes, list(inputs), [y for y in made if leaves[y]], [y for y in made if not leaves[y]])


def _runs(graph: Graph, most_bytes: int) -> list[list[Node]]:
    runs: list[list[Node]] = []
    room = -1
    for node in graph.nodes:
        size = sum(y.nbytes for y in node.outputs)
        if node.op == KERNEL and size < room:
            runs[-1].append(node)
            room -= size
        else:
            runs.append([node])
            room = most_bytes - size if node.op == KERNEL else -1
    return runs
