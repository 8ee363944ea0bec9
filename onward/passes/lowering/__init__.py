"""Applies a backend's lowerings until only ops that it runs are left."""

from collections.abc import Callable, Sequence

from onward.errors import UnsupportedError
from onward.ir import Graph, Node, Value
from onward.ir.schema import BARRIER, OWN_DOMAIN, split_domain
from onward.passes.lowering.ceil_mode import without_dropped_windows
from onward.passes.lowering.pruning import prune

# What takes a node's place. None keeps the node, or leaves it to another table of lowerings.
Outputs = Value | Sequence[Value] | None
# (context, node, *inputs). Read shapes and attributes from the node, but operands from `inputs`: the
# node's own belong to the old graph.
Lowering = Callable[..., Outputs]
LowerNode = Callable[[Node, Sequence[Value | None]], Outputs]


class Lowerings:
    """A table of lowerings by op, filled by using it as a decorator."""

    def __init__(self) -> None:
        self.by_op: dict[str, Lowering] = {}

    def __call__(self, *ops: str) -> Callable[[Lowering], Lowering]:
        def register(function: Lowering) -> Lowering:
            self.by_op.update(dict.fromkeys(ops, function))
            return function

        return register

    def apply(self, context: object, node: Node, inputs: Sequence[Value | None]) -> Outputs:
        return self.by_op[node.op](context, node, *inputs) if node.op in self.by_op else None


def lower(graph: Graph, lower_node: LowerNode) -> Graph:
    """Afterwards, none of Onward's own ops is left, even if a lowering has emitted some."""
    lowered = prune(graph).rewrite(lower_node).map_bodies(lambda body: lower(body, lower_node))
    return expand_own_ops(lowered, lower_node)


def expand_own_ops(graph: Graph, lower_node: LowerNode) -> Graph:
    """Lowers only Onward's own ops."""

    def expand(node: Node, inputs: list[Value | None]) -> Outputs:
        if not _is_own(node):
            return None
        if (outputs := lower_node(node, inputs)) is None:
            raise UnsupportedError(f"{node.op} has no lowering.")
        return outputs

    graph = prune(graph)
    while any(_is_own(node) for node in graph.nodes):
        graph = prune(graph.rewrite(expand))
    return without_dropped_windows(graph).map_bodies(lambda body: expand_own_ops(body, lower_node))


def _is_own(node: Node) -> bool:
    return split_domain(node.op)[0] == OWN_DOMAIN and node.op != BARRIER
