"""Splits off the part of a step that nothing trains, so that ONNX Runtime may optimise it for inference."""

from collections.abc import Collection

from onward.ir import Graph, Node, Value, placeholder, replay
from onward.ir.ops.collectives import is_collective
from onward.ir.ops.recurrent import FORWARD

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", FORWARD)
# Below this many frozen weights, a second call into the runtime costs more than it saves.
_WORTH_A_CALL = 1 << 14


def split_frozen(graph: Graph, feeds: Collection[str]) -> tuple[Graph | None, Graph]:
    """The nodes that read only feeds and constants, if they hold real work, and the rest after them."""
    known = {graph.inputs[name] for name in feeds}
    frozen: set[Node] = set()
    for node in graph.nodes:
        if node.outputs[0].static or is_collective(node):
            continue
        if all(x.static or x in known for x in node.operands):
            frozen.add(node)
            known.update(node.outputs)
    weights = {x for node in frozen if node.op in _WEIGHTED for x in node.operands if x.static}
    if sum(weight.size for weight in weights) < _WORTH_A_CALL:
        return None, graph
    read = [x for node in graph.nodes if node not in frozen for x in node.operands]
    handed = dict.fromkeys(x for x in (*read, *graph.outputs.values()) if x.node in frozen)
    boundary = {f"frozen/{i}": value for i, value in enumerate(handed)}
    stand_ins = {value: placeholder(value.type) for value in handed}

    def cut(node: Node, inputs: list[Value | None]) -> list[Value]:
        outputs = node.outputs if node in frozen else replay(node, inputs)
        return [stand_ins.get(output, output) for output in outputs]

    rest = graph.rewrite(cut)
    first = Graph({name: graph.inputs[name] for name in feeds}, boundary)
    return first, Graph(rest.inputs | {name: stand_ins[v] for name, v in boundary.items()}, rest.outputs)
