"""If, Scan and Loop. The backward body reruns the forward body from the tapes, and differentiates it."""

from collections.abc import Iterable, Mapping, Sequence

from onward.errors import UnsupportedError
from onward.ir import Graph, Node, Value, constant, full, placeholder
from onward.ir.bodies import graph_of, is_random
from onward.ir.control import Values, branch, carried_count, loop, row_of, scan
from onward.passes.autodiff.engine import active_nodes, gradients
from onward.passes.autodiff.registry import Cotangents, joint


@joint("If")
def _if(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    _refuse_random(node)
    condition, *captured = node.operands
    seeds = {i: g for i, g in enumerate(incoming) if g is not None}
    wrt = [i for i, is_wanted in enumerate(wanted[1:]) if is_wanted]
    then, otherwise = (_pullback(node.attrs[name], seeds, wrt) for name in ("then_branch", "else_branch"))
    arguments = [*captured, *seeds.values()]
    found = branch(condition, lambda: then(*arguments), lambda: otherwise(*arguments))
    return _by_position(node, {i + 1: g for i, g in zip(wrt, found, strict=True)})


@joint("Scan")
def _scan(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    trip = _BackwardTrip(node, incoming, wanted)
    reverse = "scan_input_directions" not in node.attrs
    return trip.by_input(*scan(trip, trip.initial, trip.sequences, reverse=reverse))


@joint("Loop")
def _loop(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    trip = _BackwardTrip(node, incoming, wanted)
    count = node.outputs[carried_count(node) - 1]

    def step(done: Value, carried: Values) -> tuple[Value, Values, Values]:
        number = count - 1 - done
        rows = [row_of(sequence, number) for sequence in trip.sequences]
        # The body's condition was true, or the trip would not have run. Its counter was the trip's number.
        slices = [number, constant(True), *rows[: trip.taped], number, *rows[trip.taped :]]
        return constant(True), *trip(carried, slices)

    return trip.by_input(*loop(step, count, constant(True), trip.initial))


class _BackwardTrip:
    """One trip of the gradient of a Scan or a Loop.

    It carries the cotangents of the carried values, and running sums of those of the captured values. Its
    slices are the forward body's inputs on that trip, followed by the cotangents of what the body stacked.
    """

    def __init__(self, node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> None:
        _refuse_random(node)
        self._node, body = node, node.attrs["body"]
        # Where the carried values start, among the inputs and among the outputs of the body.
        first, shift = (2, 1) if node.op == "Loop" else (0, 0)
        carried, own = carried_count(node), len(node.inputs) - node.attrs["captured"]
        stacked = {i: g for i, g in enumerate(incoming) if g is not None and i >= carried}
        wrt = _varying_inputs(body, wanted, {i + shift: i + first for i in range(carried)})
        self._carried = [i for i in wrt if i < first + carried]
        self._sliced = [i for i in wrt if first + carried <= i < own]
        self._summed = [i for i in wrt if i >= own]
        seeded = [*(i - first + shift for i in self._carried), *(i + shift for i in stacked)]
        self._pullback = _pullback(body, seeded, [*self._carried, *self._summed, *self._sliced])
        self._own = own
        last = [incoming[i - first] for i in self._carried] + [None] * len(self._summed)
        self.initial = [
            full(node.operands[i].type, 0) if g is None else g
            for i, g in zip([*self._carried, *self._summed], last, strict=True)
        ]
        self.taped = carried - shift  # a Loop's counter has no tape
        tapes = node.outputs[len(node.outputs) - self.taped :]
        formals, results = (list(ends.values()) for ends in (body.inputs, body.outputs))
        assert results[len(results) - self.taped :] == formals[first : first + self.taped], "no tapes"
        self.sequences = [*tapes, *node.operands[first + carried : own], *stacked.values()]

    def __call__(self, carried: Values, slices: Values) -> tuple[Values, Values]:
        own, count = self._own, len(self._carried)
        found = self._pullback(*slices[:own], *self._node.operands[own:], *carried[:count], *slices[own:])
        sums = [total + g for total, g in zip(carried[count:], found[count : len(carried)], strict=True)]
        return [*found[:count], *sums], found[len(carried) :]

    def by_input(self, last: Values, stacks: Values) -> Cotangents:
        positions = [*self._carried, *self._summed, *self._sliced]
        return _by_position(self._node, dict(zip(positions, [*last, *stacks], strict=True)))


def _varying_inputs(body: Graph, wanted: Sequence[bool], feeds: Mapping[int, int]) -> list[int]:
    """The inputs of a body that vary on some trip. `feeds` says which output becomes which input."""
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    found = {i for i, is_wanted in enumerate(wanted) if is_wanted}
    while True:
        _, varying = active_nodes(outputs, [inputs[i] for i in found])
        reached = {fed for output, fed in feeds.items() if outputs[output] in varying}
        if reached <= found:
            return sorted(found)
        found |= reached


def _pullback(body: Graph, seeded: Iterable[int], wrt: Sequence[int]) -> Graph:
    """From a body's inputs and the cotangents of the `seeded` outputs to those of the inputs `wrt`."""
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    seeds = [(outputs[i], placeholder(outputs[i].type)) for i in seeded]
    found = gradients(seeds, [inputs[i] for i in wrt])
    results = [full(inputs[i].type, 0) if g is None else g for i, g in zip(wrt, found, strict=True)]
    return graph_of([*inputs, *(seed for _, seed in seeds)], results)


def _by_position(node: Node, found: Mapping[int, Value]) -> Cotangents:
    return [found.get(position) for position in range(len(node.inputs))]


def _refuse_random(node: Node) -> None:
    if is_random(node):
        raise UnsupportedError(
            f"the body of this {node.op} draws random numbers, which its gradient could not repeat; "
            "draw them outside the body, or freeze the weights that come before"
        )
