"""Turning a Loop into a Scan, when its trips can be counted at compile time.

Exporters write a `for` as a Loop with counters among its carried values. That part of the body reads no data,
so it is run once here, and the Scan gets its results as sequences.
"""

from dataclasses import dataclass

import numpy as np

from onward.ir.bodies import graph_of, is_random
from onward.ir.constants import array_of
from onward.ir.control import Values, loop, scan
from onward.ir.graph import Graph
from onward.ir.ort import run_once
from onward.ir.types import Array
from onward.ir.value import Node, Value, constant
from onward.ir.writing import to_proto

# Counting stops here, since a Loop may never end.
_MAX_TRIPS = 100_000


@dataclass(frozen=True)
class ClosedLoop:
    """`body` maps (trip, *carried, *captured) to (condition, *carried, *stacked)."""

    body: Graph
    limit: Value
    condition: Value
    initial: Values
    captured: Values

    def step(self, trip: Value, carried: Values) -> tuple[Value, Values, Values]:
        going, *results = self.body(trip, *carried, *self.captured)
        return going, results[: len(carried)], results[len(carried) :]


def as_scan(source: ClosedLoop) -> Values | None:
    """The last carried values and the stacks, or None if the number of trips depends on data."""
    (trip, *formals), (going, *results) = source.body.inputs.values(), source.body.outputs.values()
    count = len(source.initial)
    known = _known_values(source)
    if not (source.limit.static and source.condition.static and (going.static or going in known)):
        return None
    counters = [i for i in range(count) if formals[i] in known]
    others = [i for i in range(count) if i not in counters]
    outer = dict(zip(formals[count:], source.captured, strict=True))
    lookups = [node for node in source.body.nodes if _is_lookup(node, known, outer)]
    watched = [
        trip,
        *(formals[i] for i in counters),
        *results[count:],
        *(node.operands[1] for node in lookups),
    ]
    last, history = _simulate(source, counters, [value for value in dict.fromkeys(watched) if value in known])
    if len(history[trip]) > _MAX_TRIPS:
        return None
    given = {value: constant(history[value]) for value in (trip, *(formals[i] for i in counters))}
    for node in lookups:  # so that each trip's gradient is one slice, and not a whole table of zeros
        table, indices = node.operands
        given[node.outputs[0]] = _rows(outer[table], history[indices], node.attrs["axis"])
    rest = graph_of(
        [*(formals[i] for i in others), *given, *outer], [*(results[i] for i in others), *results[count:]]
    )

    def step(carried: Values, slices: Values) -> tuple[Values, Values]:
        found = rest(*carried, *slices, *source.captured)
        return found[: len(others)], found[len(others) :]

    carried, stacks = scan(step, [source.initial[i] for i in others], list(given.values()))
    finals = dict(zip([*counters, *others], [*map(constant, last), *carried], strict=True))
    stacks = [
        constant(history[row]) if row in known else s for row, s in zip(results[count:], stacks, strict=True)
    ]
    return [*(finals[i] for i in range(count)), *stacks]


def _known_values(source: ClosedLoop) -> set[Value]:
    """The values of the body that depend on no data, on any trip."""
    (trip, *formals), (_, *results) = source.body.inputs.values(), source.body.outputs.values()
    counters = {i for i, value in enumerate(source.initial) if value.static}
    while True:
        known = {trip, *(formals[i] for i in counters)}
        for node in source.body.nodes:
            if not is_random(node) and all(x.static or x in known for x in node.operands):
                known.update(node.outputs)
        lost = {i for i in counters if not (results[i].static or results[i] in known)}
        if not lost:
            return known
        counters -= lost


def _is_lookup(node: Node, known: set[Value], outer: dict[Value, Value]) -> bool:
    return node.op == "Gather" and node.operands[0] in outer and node.operands[1] in known


def _simulate(
    source: ClosedLoop, counters: list[int], watched: Values
) -> tuple[list[Array], dict[Value, Array]]:
    """The last value of each counter, and each watched value of the body on every trip."""
    (trip, *formals), (going, *results) = source.body.inputs.values(), source.body.outputs.values()
    body = graph_of(
        [trip, *(formals[i] for i in counters)], [going, *(results[i] for i in counters), *watched]
    )
    limit = constant(np.minimum(array_of(source.limit), _MAX_TRIPS + 1))
    condition, *initial = (
        constant(array_of(v)) for v in (source.condition, *(source.initial[i] for i in counters))
    )
    last, stacks = loop(ClosedLoop(body, limit, condition, initial, []).step, limit, condition, initial)
    arrays = run_once(to_proto(graph_of([], [*last, *stacks])), {})
    return arrays[: len(last)], dict(zip(watched, arrays[len(last) :], strict=True))


def _rows(table: Value, indices: Array, axis: int) -> Value:
    in_order = np.array_equal(indices, np.arange(table.shape[axis]))
    return (table if in_order else table.take(indices, axis)).moveaxis(axis % table.ndim, 0)
