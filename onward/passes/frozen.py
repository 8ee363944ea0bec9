"""Keeps frozen weights in their narrow dtype for all but the moment in which an op reads them."""

import itertools
from collections.abc import Collection, Sequence

from onward.ir import Graph, Node, Value, emit, replay
from onward.ir.schema import BARRIER, RESHAPES

_WIDENING = ("Cast", "DequantizeLinear")
_WORTH_REPEATING_BYTES = 1 << 16


def widen_at_use(graph: Graph, feeds: Collection[str]) -> Graph:
    """After: each reader of a widened weight has a copy of its own, which is made just before it.

    Otherwise the float32 copies of all weights would live from the start of a step to its backward pass.
    """
    stored = {value for name, value in graph.inputs.items() if name not in feeds} - graph.updates.keys()
    wide: set[Value] = set()
    for node in graph.nodes:
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        if x is not None and all(other.static or other in stored for other in node.operands[1:]):
            widens = node.op in _WIDENING and x in stored and y.nbytes > max(x.nbytes, _WORTH_REPEATING_BYTES)
            if widens or (x in wide and (node.op == "Transpose" or node.op in RESHAPES)):
                wide.add(y)
    uses = itertools.count()

    def again(value: Value) -> Value:
        if value.node is None:  # the mark keeps the copies from being merged
            return emit(BARRIER, [value], {"use": next(uses)}, types=[value.type])[0]
        return replay(value.node, [again(value.node.operands[0]), *value.node.inputs[1:]])[0]

    def read_afresh(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        if node.outputs[0] in wide or wide.isdisjoint(node.operands):
            return None
        pairs = zip(node.inputs, inputs, strict=True)
        return replay(node, [again(old) if old is not None and old in wide else new for old, new in pairs])

    return graph.rewrite(read_afresh) if wide else graph
