"""Turning Python functions on values into the closed bodies of control-flow nodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from onward.ir.constants import array_of
from onward.ir.graph import Graph, ancestors
from onward.ir.schema import RANDOM
from onward.ir.value import Node, Value, constant, next_serial, placeholder

# Static values up to this size enter a body as literals, so that they can still give shapes there.
_LITERAL_BYTES = 1 << 16
_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


@dataclass(frozen=True)
class Trace:
    """What a function added to the graph. Its nodes may read any value from outside."""

    formals: Sequence[Value]
    results: Sequence[Value]
    nodes: Sequence[Node]


def trace(function: Callable[..., Iterable[Value]], formals: Sequence[Value]) -> Trace:
    older, token = _MadeBefore(next_serial()), _tracing.set(True)
    try:
        results = list(function(*formals))
    finally:
        _tracing.reset(token)
    return Trace(formals, results, ancestors(results, stop=older))


def inside_body() -> bool:
    """Whether the values that are made now belong to a body, and so cannot be computed on their own."""
    return _tracing.get()


def hoist(traced: Trace) -> Trace:
    """Loop-invariant code motion: drops the nodes that give the same result on every trip from the body."""
    changing = set(traced.formals)
    nodes = []
    for node in traced.nodes:
        if is_random(node) or not changing.isdisjoint(node.operands):
            nodes.append(node)
            changing.update(node.outputs)
    return Trace(traced.formals, traced.results, nodes)


def close(*traces: Trace) -> tuple[list[Graph], list[Value]]:
    """A closed graph for each trace, and the outer values that each of them takes as its last inputs."""
    outer = list(dict.fromkeys(value for traced in traces for value in _outer_values(traced)))
    literals = {v: _literal(v) for v in outer if v.static and (v.node is None or v.nbytes <= _LITERAL_BYTES)}
    captured = [value for value in outer if value not in literals]
    bodies = []
    for traced in traces:
        inputs = [placeholder(value.type) for value in (*traced.formals, *captured)]
        open_graph = graph_of([*traced.formals, *captured, *literals], traced.results)
        bodies.append(graph_of(inputs, open_graph(*inputs, *literals.values(), rule=_fold_shape)))
    return bodies, captured


def graph_of(inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
    """A graph whose inputs and outputs are known by position alone."""
    return Graph({f"in{i}": x for i, x in enumerate(inputs)}, {f"out{i}": y for i, y in enumerate(outputs)})


def bodies_of(node: Node) -> dict[str, Graph]:
    return {name: body for name, body in node.attrs.items() if isinstance(body, Graph)}


def nested_nodes(graph: Graph) -> Iterator[Node]:
    """Each node, followed by those of its bodies."""
    for node in graph.nodes:
        yield node
        for body in bodies_of(node).values() if "captured" in node.attrs else ():
            yield from nested_nodes(body)


def is_random(node: Node) -> bool:
    """Whether a second run of the node, bodies included, may give other results."""
    if node.op == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is not None and (not training.static or bool(array_of(training)))
    return node.op in RANDOM or any(is_random(n) for body in bodies_of(node).values() for n in body.nodes)


@dataclass(frozen=True)
class _MadeBefore:
    serial: int

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.node is not None and value.node.serial < self.serial


def _outer_values(traced: Trace) -> list[Value]:
    inner = {*traced.formals, *(output for node in traced.nodes for output in node.outputs)}
    read = [*(operand for node in traced.nodes for operand in node.operands), *traced.results]
    return [value for value in read if value not in inner]


def _fold_shape(node: Node, inputs: list[Value | None]) -> Value | None:
    """Turns Shape and Size into literals, so that no static value in a body depends on the body's inputs."""
    return _literal(node.outputs[0]) if node.op in ("Shape", "Size") else None


def _literal(value: Value) -> Value:
    return value if value.node is None else constant(array_of(value))
