"""Cuts a step into segments, at each collective and wherever a segment would be very long."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from onward.ir import Graph, Node, Value, ancestors, emit, placeholder
from onward.ir.graph import NEXT
from onward.ir.ops.collectives import SUM, Collective, is_collective
from onward.ir.schema import RESHAPES
from onward.ir.types import UNKNOWN
from onward.passes.distributed.ordering import KEPT

_Goals = dict[str, Value]
# Opening a session is quadratic: ONNX Runtime searches the graph's inputs and outputs once for each node.
MAX_NODES = 10_000


def cut(graph: Graph) -> list[Graph | Collective]:
    """Splits a graph with ordered collectives into those collectives and the graphs between them.

    Values pass between segments by name. No segment reads state that an earlier one has written.
    """
    stages: list[Graph | Collective] = []
    for stage in _at_collectives(graph):
        if isinstance(stage, Graph) and len(stage.nodes) > MAX_NODES:
            stages += _in_parts(stage, f"part/{len(stages)}")
        else:
            stages.append(stage)
    return stages


def _in_parts(graph: Graph, prefix: str) -> list[Graph | Collective]:
    """Splits the nodes in order. State is written in the first part after which nothing reads it."""
    count = math.ceil(len(graph.nodes) / MAX_NODES)
    part_of = {node: i * count // len(graph.nodes) for i, node in enumerate(graph.nodes)}
    ready = {y: part_of[y.node] if y.node and _is_passed_on(y) else count - 1 for y in graph.outputs.values()}
    last_read = dict(ready)
    for node in reversed(graph.nodes):
        # A value that is not passed on is recomputed in each part that reads it, and needs its operands.
        remade = [last_read.get(y, 0) for y in node.outputs if not _is_passed_on(y)]
        part = max([part_of[node], *remade])
        last_read.update({x: max(part, last_read.get(x, 0)) for x in node.operands})
    goals: list[_Goals] = [{} for _ in range(count)]
    for name, y in graph.outputs.items():
        old = graph.inputs.get(name.removeprefix(NEXT)) if name.startswith(NEXT) else None
        goals[max(ready[y], 0 if old is None else last_read.get(old, 0))][name] = y
    cutter = _Cutter(graph, prefix)
    for part, nodes in groupby(graph.nodes, part_of.__getitem__):
        cutter.add_segment(goals[part], [y for node in nodes for y in node.outputs if _is_passed_on(y)])
    return cutter.stages()


def _at_collectives(graph: Graph) -> list[Graph | Collective]:
    """Each segment computes no more than the next collective needs, so that it starts as early as it can.

    State is written in the last two segments, after everything that reads it.
    """
    if not any(map(is_collective, graph.nodes)):
        return [graph]
    graph = graph.rewrite(_send_before_reshaping)
    collectives = sorted(filter(is_collective, graph.nodes), key=lambda node: node.attrs["order"])
    cutter = _Cutter(graph, "handed")
    for node in collectives:
        cutter.add_collective(node)
    results = {name: value for name, value in graph.outputs.items() if not name.startswith(KEPT)}
    if sum(node.op != SUM for node in collectives) > 1:
        early = cutter.independent_of(collectives[-1], results)
        cutter.add_segment(early)
        results = {name: value for name, value in results.items() if name not in early}
    cutter.add_segment(results)
    return cutter.stages()


def _send_before_reshaping(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
    """Lets a gradient's kernel write straight into the bucket. A Reshape would copy it there."""
    if not is_collective(node):
        return None
    sources = [_before_reshapes(value) for value in inputs if value is not None]
    types = [source.type for source in sources] * (len(node.outputs) // len(sources))
    outputs = emit(node.op, sources, node.attrs, types=types)
    return [new.reshape(old.shape) for new, old in zip(outputs, node.outputs, strict=True)]


def _before_reshapes(value: Value) -> Value:
    node = value.made_by(*RESHAPES)
    return _before_reshapes(node.operands[0]) if node and UNKNOWN not in node.operands[0].shape else value


def _is_passed_on(value: Value) -> bool:
    """Constants and views are cheaper to recompute, and a tensor of unknown length has no fixed buffer."""
    return not value.static and _before_reshapes(value) is value and UNKNOWN not in value.shape


class _Cutter:
    def __init__(self, graph: Graph, prefix: str) -> None:
        self._inputs, self._prefix = graph.inputs, prefix
        self._names = {value: name for name, value in graph.inputs.items()}
        self._producers: dict[Value, _Goals] = {}  # the outputs of the segment that computes a value
        self._known = set(self._names)
        self._stages: list[tuple[list[Value], _Goals] | Collective] = []

    def add_collective(self, node: Node) -> None:
        order, count = node.attrs["order"], len(node.operands)
        sent = {f"sent/{order}/{i}": value for i, value in enumerate(node.operands)}
        received = {f"received/{order}/{i}": value for i, value in enumerate(node.outputs[:-count])}
        self.add_segment(sent)
        sent_types, received_types = ({n: v.type for n, v in part.items()} for part in (sent, received))
        self._stages.append(Collective(node.op, node.attrs, sent_types, received_types))
        self._names.update(zip(node.outputs, [*received, *sent], strict=True))
        self._known.update(node.outputs)

    def add_segment(self, goals: Mapping[str, Value], for_later: Sequence[Value] = ()) -> None:
        if not goals and not for_later:
            return
        outputs = dict(goals)
        nodes, reads = self._needs([*goals.values(), *for_later])
        for value in reads:
            if value not in self._names:
                self._names[value] = f"{self._prefix}/{len(self._names)}"
                self._producers[value][self._names[value]] = value
        made = [value for node in nodes for value in node.outputs if _is_passed_on(value)]
        self._producers.update({value: outputs for value in made if value not in self._known})
        self._known.update(made)
        self._stages.append((reads, outputs))

    def independent_of(self, last: Node, results: Mapping[str, Value]) -> _Goals:
        """The new state that can be written while the `last` collective is still under way."""
        waiting = set(last.outputs)
        for node in self._needs(results.values())[0]:
            if not waiting.isdisjoint(node.operands):
                waiting.update(node.outputs)
        early = {name: v for name, v in results.items() if name.startswith(NEXT) and v not in waiting}
        while True:
            read_later = set(self._needs(v for name, v in results.items() if name not in early)[1])
            safe = {n: v for n, v in early.items() if self._inputs[n.removeprefix(NEXT)] not in read_later}
            if len(safe) == len(early):
                return early
            early = safe

    def stages(self) -> list[Graph | Collective]:
        needed = (stage for stage in self._stages if isinstance(stage, Collective) or stage[1])
        return [stage if isinstance(stage, Collective) else self._graph(*stage) for stage in needed]

    def _needs(self, goals: Iterable[Value]) -> tuple[list[Node], list[Value]]:
        """The nodes that are still to run for `goals`, and the known values that they read."""
        goals = list(goals)
        nodes = ancestors(goals, stop=self._known)
        used = dict.fromkeys([*(operand for node in nodes for operand in node.operands), *goals])
        return nodes, [value for value in used if value in self._known]

    def _graph(self, reads: Sequence[Value], outputs: _Goals) -> Graph:
        inputs = {self._names[value]: placeholder(value.type) for value in reads}
        results = Graph(dict(zip(inputs, reads, strict=True)), outputs)(*inputs.values())
        return Graph(inputs, dict(zip(outputs, results, strict=True)))
