"""Reverse-mode differentiation. The engine prunes, sums and undoes broadcasting; rules do the calculus."""

from collections.abc import Iterable, Mapping, Sequence

from onward.errors import UnsupportedError
from onward.ir import Graph, Node, Value, ancestors, op, scope
from onward.ir.reading.reader import read_body
from onward.ir.schema import OPSET
from onward.passes.autodiff.registry import COMPOSITES, FLAT, INPUT_RULES, JOINT_RULES, is_differentiable
from onward.passes.autodiff.totals import Totals


def gradients(
    cotangents: Mapping[Value, Value] | Iterable[tuple[Value, Value]], wrt: Sequence[Value]
) -> list[Value | None]:
    """The vector-Jacobian product, from (output, cotangent) pairs. None stands for a gradient of zero."""
    seeds = list(cotangents.items() if isinstance(cotangents, Mapping) else cotangents)
    nodes, varying = active_nodes([output for output, _ in seeds], wrt)
    if missing := sorted({node.op for node in nodes if not is_differentiable(node.op)}):
        raise UnsupportedError(
            f"there is no gradient for {', '.join(missing)}; freeze the weights that come before, "
            "or cut the model there"
        )
    totals = Totals()
    for output, cotangent in seeds:
        totals.add(output, cotangent)
    for node in reversed(nodes):
        with scope(node.scope):
            incoming = [totals.of(output) for output in node.outputs]
            if all(cotangent is None for cotangent in incoming):
                continue
            wanted = [value in varying for value in node.inputs]
            for position, outgoing in enumerate(_pull_back(node, incoming, wanted)):
                if outgoing is not None and position < len(wanted) and wanted[position]:
                    value = node.inputs[position]
                    assert value is not None
                    totals.add(value, _unbroadcast(outgoing, value, node))
    return [totals.of(value) for value in wrt]


def active_nodes(outputs: Sequence[Value], wrt: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes on a differentiable path from `wrt` to `outputs`, and the values that vary with `wrt`."""
    varying = {value for value in wrt if value.is_float}
    forward = ancestors(outputs)
    for node in forward:
        if node.op not in FLAT and not varying.isdisjoint(_differentiable_operands(node)):
            varying.update(output for output in node.outputs if output.is_float)
    useful = varying.intersection(outputs)
    active = []
    for node in reversed(forward):
        operands = varying.intersection(_differentiable_operands(node))
        if operands and node.op not in FLAT and not useful.isdisjoint(node.outputs):
            active.append(node)
            useful |= operands
    return active[::-1], varying


def decompose(graph: Graph) -> Graph:
    """Replaces composite ops, so that the forward pass computes what the backward pass reads."""

    def expand(node: Node, inputs: list[Value | None]) -> Value | Sequence[Value] | None:
        return COMPOSITES[node.op](node, *inputs) if node.op in COMPOSITES else None

    while any(node.op in COMPOSITES for node in graph.nodes):
        graph = graph.rewrite(expand)
    return graph.map_bodies(decompose)


def _differentiable_operands(node: Node) -> list[Value]:
    rules = INPUT_RULES.get(node.op, {})
    return [v for i, v in enumerate(node.inputs) if v is not None and rules.get(i, True) is not None]


def _pull_back(node: Node, incoming: list[Value | None], wanted: list[bool]) -> Sequence[Value | None]:
    if node.op in JOINT_RULES:
        return JOINT_RULES[node.op](node, incoming, wanted)
    if node.op not in INPUT_RULES:
        return _through_composite(node, incoming, wanted)
    rules = INPUT_RULES[node.op]
    if any(cotangent is not None for cotangent in incoming[1:]):
        raise UnsupportedError(f"only the first output of {node.op} has a gradient")
    outgoing = []
    for position, is_wanted in enumerate(wanted):
        if is_wanted and position not in rules:
            raise UnsupportedError(f"there is no gradient for input {position} of {node.op}")
        rule = rules[position] if is_wanted else None
        outgoing.append(rule(incoming[0], node.outputs[0], *node.inputs, **node.attrs) if rule else None)
    return outgoing


def _through_composite(node: Node, incoming: list[Value | None], wanted: list[bool]) -> list[Value | None]:
    # A value that is passed twice needs a gradient for each position, so each position gets its own alias.
    aliases = [op.Identity(v) if is_wanted else v for v, is_wanted in zip(node.inputs, wanted, strict=True)]
    expanded = COMPOSITES.get(node.op, _function_body)(node, *aliases)
    outputs = [expanded] if isinstance(expanded, Value) else expanded
    seeds = [(output, g) for output, g in zip(outputs, incoming, strict=True) if g is not None]
    wrt = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted and alias is not None]
    found = iter(gradients(seeds, wrt))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _function_body(node: Node, *inputs: Value | None) -> Sequence[Value]:
    outputs = read_body(node.op, OPSET, inputs, node.attrs, len(node.outputs))
    if outputs is None:
        raise UnsupportedError(f"there is no gradient for {node}")
    return outputs


def _unbroadcast(cotangent: Value, value: Value, node: Node) -> Value:
    trailing = zip(reversed(value.shape), reversed(cotangent.shape), strict=False)
    if cotangent.ndim < value.ndim or any(size not in (1, found) for size, found in trailing):
        raise AssertionError(f"the rule of {node} gave a {cotangent.type} gradient for a {value.type} input")
    return cotangent.sum_to(value.shape).astype(value.dtype)
