"""Horizontal fusion: gathers independent nests into one launch, as a GPU needs for its many small tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from onward.ir import Graph, Node, Value
from onward.ir.ops.collectives import is_collective
from onward.passes.fusion.loops.kernels import Nest
from onward.passes.fusion.loops.limits import GridLimits, LoopLimits
from onward.passes.fusion.loops.tracing import buffer_of

Unit = Nest | Node


def batch_nests(
    graph: Graph, follows: Mapping[Unit, Set[Unit]], rounds: Mapping[Unit, int], limits: LoopLimits
) -> list[list[Nest] | Node]:
    """`follows` lists the units in a valid order, each with those that it must run after.

    What can wait, such as an optimizer's updates, moves to the end. What needs only the graph's inputs, such
    as the casts of weights, moves to the start. A kernel then takes in nests until one depends on it.
    """
    assert limits.grid is not None
    deadlines = _deadlines(follows)
    stages = {unit: (rounds[unit], deadlines[unit]) for unit in follows}
    late = _late_levels(graph, follows, limits.small_size)
    early = _early_levels({u: before for u, before in follows.items() if u not in late}, limits.small_size)

    def position(unit: Unit) -> tuple[float, ...]:
        # Nests of one size are likely to be equal, and then share their code.
        kind = (unit.size, len(unit.steps)) if isinstance(unit, Nest) else ()
        if unit in late:
            return 2, *stages[unit], -late[unit], *kind
        return (0, early[unit], *kind) if unit in early else (1,)

    kernels: list[list[Nest] | Node] = []
    for unit in sorted(follows, key=position):
        last = kernels[-1] if kernels else None
        if isinstance(last, list) and stages[last[0]] == stages[unit] and follows[unit].isdisjoint(last):
            if isinstance(unit, Node):  # it goes first, and the kernel stays open for more nests
                kernels.insert(-1, unit)
                continue
            if _fit_one_launch([*last, unit], limits.max_nests, limits.grid):
                last.append(unit)
                continue
        kernels.append([unit] if isinstance(unit, Nest) else unit)
    return kernels


def _deadlines(follows: Mapping[Unit, Set[Unit]]) -> dict[Unit, float]:
    """The first collective that waits for each unit. A launch that served two would hold the first back."""
    deadlines: dict[Unit, float] = dict.fromkeys(follows, math.inf)
    for unit, before in reversed(list(follows.items())):
        if isinstance(unit, Node) and is_collective(unit):
            deadlines[unit] = min(deadlines[unit], unit.attrs["order"])
        for earlier in before:
            deadlines[earlier] = min(deadlines[earlier], deadlines[unit])
    return deadlines


def _fit_one_launch(nests: Sequence[Nest], max_nests: int, grid: GridLimits) -> bool:
    buffers = set[Value]().union(*(nest.reads | nest.steps.keys() for nest in nests))
    return len(nests) <= max_nests and len(buffers) <= grid.max_buffers


def _late_levels(graph: Graph, follows: Mapping[Unit, Set[Unit]], small_size: int) -> dict[Unit, int]:
    """The units that can run at the end, each with the longest chain of units that must follow it."""
    alive = {*graph.inputs.values(), *map(buffer_of, graph.updates.values())}
    followers: dict[Unit, list[Unit]] = defaultdict(list)
    levels: dict[Unit, int] = {}
    for unit, before in reversed(list(follows.items())):
        if all(follower in levels for follower in followers[unit]) and _can_wait(unit, alive, small_size):
            levels[unit] = 1 + max((levels[follower] for follower in followers[unit]), default=0)
            alive.update(_reads(unit))
        for earlier in before:
            followers[earlier].append(unit)
    return levels


def _can_wait(unit: Unit, alive: Set[Value], small_size: int) -> bool:
    """Waiting keeps the operands in memory. That must cost little, next to what is `alive` at the end."""
    if isinstance(unit, Node):  # such as the Concat of every gradient's norm
        return not is_collective(unit) and all(x.size <= 1 or x.static for x in unit.operands)
    largest = max([small_size, *(y.size for y in unit.steps if y in alive)])
    return all(x.size <= largest or x.static or x in alive for x in _reads(unit))


def _early_levels(follows: Mapping[Unit, Set[Unit]], small_size: int) -> dict[Unit, int]:
    """The nests that can run at the start, without making results that are larger than their operands."""
    levels: dict[Unit, int] = {}
    for unit, before in follows.items():
        if isinstance(unit, Nest) and all(earlier in levels for earlier in before):
            read = sum(x.nbytes for x in _reads(unit))
            if all(y.size <= small_size or y.nbytes <= read for y in unit.steps):
                levels[unit] = 1 + max((levels[earlier] for earlier in before), default=0)
    return levels


def _reads(unit: Unit) -> Iterable[Value]:
    return unit.reads - unit.steps.keys() if isinstance(unit, Nest) else map(buffer_of, unit.operands)
