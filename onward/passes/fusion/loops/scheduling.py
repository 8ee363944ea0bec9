"""Decides which steps share a loop nest, which nests share a kernel, and the order in which they run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from onward.ir import Graph, Node, Value
from onward.ir.ops.collectives import is_collective
from onward.passes.fusion.loops.batching import Unit, batch_nests
from onward.passes.fusion.loops.expressions import Step, cost_of
from onward.passes.fusion.loops.kernels import Nest
from onward.passes.fusion.loops.limits import GridLimits, LoopLimits
from onward.passes.fusion.loops.tracing import buffer_of

_LOOK_BACK = 16  # a step that is moved to a much earlier nest would hold its memory for longer
_FAR_LOOK_BACK = 1024  # past the same step for every other weight, as in loss scaling


def schedule_steps(graph: Graph, work: Iterable[Step | Node], limits: LoopLimits) -> list[list[Nest] | Node]:
    """The kernels, each a list of nests, and the other nodes, in an order in which they can run."""
    order = _Order(graph, limits)
    for item in work:
        order.add(item)
    if limits.grid:
        return batch_nests(graph, {unit: order.follows[unit] for unit in order.units}, order.round, limits)
    kernels: list[list[Nest] | Node] = []
    for unit in order.units:
        last = kernels[-1] if kernels else None
        if isinstance(unit, Node):
            kernels.append(unit)
        elif (
            isinstance(last, list)
            and order.round[last[0]] == order.round[unit]
            and _can_share_kernel(last, unit, limits)
        ):
            last.append(unit)
        else:
            kernels.append([unit])
    return kernels


def _can_share_kernel(kernel: Sequence[Nest], nest: Nest, limits: LoopLimits) -> bool:
    """Unrelated nests stay apart unless they are tiny, so that equal layers get the same kernel."""
    follows = any(not nest.reads.isdisjoint(earlier.steps) for earlier in kernel)
    tiny = all(other.size <= limits.small_size for other in (*kernel, nest))
    return len(kernel) < limits.max_nests and (follows or tiny)


class _Order:
    """Places each step into a nest, and keeps the nests and the unfused nodes in a valid order."""

    def __init__(self, graph: Graph, limits: LoopLimits) -> None:
        self._limits = limits
        self.units: list[Unit] = []
        # The last collective that each unit depends on. Only units of the same round are merged.
        self.round: dict[Unit, int] = {}
        self.follows: dict[Unit, set[Unit]] = defaultdict(set)  # the units that each must run after
        self._producers: dict[Value, Unit] = {}
        self._readers: dict[Value, set[Unit]] = defaultdict(set)
        self._awaited: set[Unit] = set()  # those that another unit must run after
        self._replaces = {buffer_of(new): old for old, new in graph.updates.items()}

    def add(self, item: Step | Node) -> None:
        if isinstance(item, Step):
            reads, results = [load.buffer for load in item.loads], [item.result]
        else:
            reads, results = [buffer_of(x) for x in item.operands], list(item.outputs)
        producers = {self._producers[x] for x in reads if x in self._producers}
        round_ = max((self.round[producer] for producer in producers), default=-1)
        # State is updated in place, so its update must follow every reader of the old value.
        before = producers.union(*(self._readers[self._replaces[y]] for y in results if y in self._replaces))
        unit: Unit | None = self._join(item, before, round_) if isinstance(item, Step) else None
        if unit is None:
            unit = Nest(item) if isinstance(item, Step) else item
            self.units.append(unit)
            self.round[unit] = (
                item.attrs["order"] if isinstance(item, Node) and is_collective(item) else round_
            )
        self.follows[unit] |= before - {unit}
        self._awaited |= before - {unit}
        self._producers.update(dict.fromkeys(results, unit))
        for buffer in reads:
            self._readers[buffer].add(unit)

    def _join(self, step: Step, before: set[Unit], round_: int) -> Nest | None:
        """Adds `step` to a recent nest that reads or writes the same data, if there is one.

        If the step must follow a later unit, the nest moves to the end, provided that nothing waits for it.
        """
        shared = {load.buffer for load in step.loads if 2 * load.access.footprint >= step.size}
        reads, held_back = {load.buffer for load in step.loads}, False
        takes_no_memory = step.reduction or step.result in self._replaces
        look_back = _FAR_LOOK_BACK if self._limits.grid and takes_no_memory else _LOOK_BACK
        for unit in self.units[: -look_back - 1 : -1]:
            if isinstance(unit, Nest) and self.round[unit] == round_:
                related = not reads.isdisjoint(unit.steps) or not shared.isdisjoint(unit.reads)
                if self._limits.grid and step.reduction and step.size <= self._limits.small_size:
                    # Partial sums from one nest are finished together, so that what reads them all can join.
                    related |= any(self._producers.get(x) in self.follows[unit] for x in shared)
                can_meet = not held_back or unit not in self._awaited
                if related and can_meet and self._has_room(unit, step) and (fitted := unit.fitted(step)):
                    unit.add(fitted)
                    if held_back:
                        self.units.remove(unit)
                        self.units.append(unit)
                    return unit
            held_back |= unit in before
        return None

    def _has_room(self, nest: Nest, step: Step) -> bool:
        cost = sum(cost_of(member.expression) for member in (step, *nest.steps.values()))
        if self._limits.grid and not _suit_one_grid(nest, step, self._limits.grid):
            return False
        return len(nest.steps) < self._limits.max_steps and cost <= self._limits.max_nest_cost


def _suit_one_grid(nest: Nest, step: Step, grid: GridLimits) -> bool:
    """A program holds its totals across rows in registers, so all reductions must agree on what a row is."""
    if len(nest.reads) + len(nest.steps) + len(step.loads) >= grid.max_buffers:
        return False
    reductions = [member for member in (step, *nest.steps.values()) if member.reduction]
    across = {member.access for member in reductions if member.across_rows}
    if not across or all(member.across_rows for member in reductions):
        return len(across) <= 1
    lengths = {member.access.runs[-1].size for member in reductions}
    return len(across) == len(lengths) == 1 and lengths.pop() <= grid.max_row
