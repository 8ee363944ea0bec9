"""Groups consecutive kernels into one node. ONNX Runtime's overhead per node equals a small kernel's work."""

from collections.abc import Iterator
from typing import NamedTuple

from onward.ir import Graph, Node, Value
from onward.ir.ops.kernel import KERNEL

# The total size of a bundle's results. They do not reuse each other's memory, and must fit a core's cache.
_MAX_BYTES = 3 << 19


class Bundle(NamedTuple):
    nodes: list[Node]  # in the order in which they run
    inputs: list[Value]
    outputs: list[Value]
    inner: list[Value]  # results that nothing outside reads


def bundled(graph: Graph, *, apart: bool = False) -> Iterator[Bundle | Node]:
    """The graph's nodes in their order, with every kernel in a bundle. `apart` gives each its own."""
    returned = set(graph.outputs.values())
    for nodes in _runs(graph, 0 if apart else _MAX_BYTES):
        if nodes[0].op != KERNEL:
            yield nodes[0]
            continue
        members, made = set(nodes), [y for node in nodes for y in node.outputs]
        inputs = dict.fromkeys(x for node in nodes for x in node.operands if x.node not in members)
        escapes = {
            y: len(nodes) == 1 or y in returned or not members.issuperset(graph.readers[y]) for y in made
        }
        yield Bundle(
            nodes, list(inputs), [y for y in made if escapes[y]], [y for y in made if not escapes[y]]
        )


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
