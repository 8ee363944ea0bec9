"""Moves max-pooling ahead of a ReLU or a bias, which commute with it and then see fewer elements."""

from onward.ir import Graph, Node, Value, op, replay, scope
from onward.ir.ops.normalization import per_channel


def pool_first(graph: Graph) -> Graph:
    """Runs before autodiff. Afterwards, no MaxPool is the only reader of a ReLU or a convolution's bias."""

    def pooled(pool: Node, old: Value, new: Value) -> Value:
        if graph.uses(old) == 1 and new.node is not None and old.node is not None:
            operands = new.node.operands
            if old.node.op == new.node.op == "Relu":
                return op.Relu(pooled(pool, old.node.operands[0], operands[0]))
            if old.node.op == new.node.op == "Conv" and len(operands) == 3:
                with scope(old.node.scope):
                    unbiased = op.Conv(*operands[:2], **new.node.attrs)
                (y,) = replay(pool, [unbiased])
                return y + per_channel(operands[2], y)
        return replay(pool, [new])[0]

    def rule(node: Node, inputs: list[Value | None]) -> Value | None:
        if node.op != "MaxPool" or len(node.outputs) > 1 or inputs[0] is None:
            return None
        return pooled(node, node.operands[0], inputs[0])

    return graph.rewrite(rule) if any(node.op == "MaxPool" for node in graph.nodes) else graph
