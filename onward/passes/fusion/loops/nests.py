"""Gathers steps into loop nests, and nests into kernels.

A nest sees its elements as rows. For each row it makes one pass per phase, and a reduction along the row ends
its phase. So softmax or LayerNorm is one nest, whose row stays in the cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from onward.ir import Graph, Node, Shape, Value
from onward.ir.ops.collectives import is_collective
from onward.passes.fusion.loops.access import loop_shape
from onward.passes.fusion.loops.expressions import Step, cost_of
from onward.passes.fusion.loops.tracing import buffer_of

_LOOK_BACK = 16  # a step that ran much earlier than it was recorded would hold memory for longer
_MOST_STEPS, _MOST_COST, _MOST_NESTS = 12, 192, 10
SMALL = 1 << 13  # elements, below which a node costs about as much as its work


class Nest:
    def __init__(self, first: Step) -> None:
        self.size = first.size
        self.steps: dict[Value, Step] = {}  # by result
        self.phases: dict[Step, int] = {}
        self.columns: int | None = None  # the length of a row, once a reduction has fixed it
        self.reads: set[Value] = set()
        self._cuts: set[int] = set()
        self.add(first)

    @property
    def shape(self) -> Shape:
        return loop_shape(self._cuts) or (1,)

    def fitted(self, step: Step) -> Step | None:
        """`step` as a part of this nest, if it can be one."""
        if self.columns and not step.reduction and step.size * self.columns == self.size:
            step = step.repeated(self.columns)
        if step.size != self.size or loop_shape(self._cuts | step.cuts) is None:
            return None
        if step.per_row and self.columns not in (None, step.access.runs[-1].size):
            return None
        for load in step.loads:
            maker = self.steps.get(load.buffer)
            if maker is not None and (maker.across_rows or maker.access != load.access):
                return None
        cost = sum(cost_of(member.expression) for member in (step, *self.steps.values()))
        return step if len(self.steps) < _MOST_STEPS and cost <= _MOST_COST else None

    def add(self, step: Step) -> None:
        makers = [self.steps[load.buffer] for load in step.loads if load.buffer in self.steps]
        self.phases[step] = max((self.phases[maker] + bool(maker.reduction) for maker in makers), default=0)
        self.steps[step.result] = step
        self.reads.update(load.buffer for load in step.loads)
        self._cuts |= step.cuts
        if step.per_row:
            self.columns = step.access.runs[-1].size


Unit = Nest | Node


def gather(graph: Graph, work: Iterable[Step | Node]) -> list[list[Nest] | Node]:
    """The kernels, each a list of nests, and the other nodes, in an order in which they can run."""
    order = _Order(graph)
    for item in work:
        order.add(item)
    kernels: list[list[Nest] | Node] = []
    for unit in order.units:
        last = kernels[-1] if kernels else None
        if isinstance(unit, Node):
            kernels.append(unit)
        elif isinstance(last, list) and order.round[last[0]] == order.round[unit] and _goes_with(last, unit):
            last.append(unit)
        else:
            kernels.append([unit])
    return kernels


def _goes_with(kernel: Sequence[Nest], nest: Nest) -> bool:
    """Unrelated work stays apart, so that equal layers get equal kernels, unless it is tiny."""
    reads = nest.reads
    follows = any(not reads.isdisjoint(earlier.steps) for earlier in kernel)
    tiny = all(other.size <= SMALL for other in (*kernel, nest))
    return len(kernel) < _MOST_NESTS and (follows or tiny)


class _Order:
    def __init__(self, graph: Graph) -> None:
        self.units: list[Unit] = []
        # The last collective that a unit waits for. Work that waits for a later one must not hold it up.
        self.round: dict[Unit, int] = {}
        self._makers: dict[Value, Unit] = {}
        self._readers: dict[Value, set[Unit]] = defaultdict(set)
        self._awaited: set[Unit] = set()
        self._replaces = {buffer_of(new): old for old, new in graph.updates.items()}

    def add(self, item: Step | Node) -> None:
        if isinstance(item, Step):
            reads, results = [load.buffer for load in item.loads], [item.result]
        else:
            reads, results = [buffer_of(x) for x in item.operands], list(item.outputs)
        makers = {self._makers[x] for x in reads if x in self._makers}
        round_ = max((self.round[maker] for maker in makers), default=-1)
        # State is written in place, so after its readers.
        before = makers.union(*(self._readers[self._replaces[y]] for y in results if y in self._replaces))
        unit: Unit | None = self._join(item, before, round_) if isinstance(item, Step) else None
        if unit is None:
            unit = Nest(item) if isinstance(item, Step) else item
            self.units.append(unit)
            is_exchange = isinstance(item, Node) and is_collective(item)
            self.round[unit] = item.attrs["order"] if isinstance(item, Node) and is_exchange else round_
        self._awaited |= before - {unit}
        self._makers.update(dict.fromkeys(results, unit))
        for buffer in reads:
            self._readers[buffer].add(unit)

    def _join(self, step: Step, before: set[Unit], round_: int) -> Nest | None:
        """Adds `step` to a recent nest that has its data at hand. Either of them may move to the other."""
        shared = {load.buffer for load in step.loads if 2 * load.access.footprint >= step.size}
        reads, held_back = {load.buffer for load in step.loads}, False
        for unit in self.units[: -_LOOK_BACK - 1 : -1]:
            if isinstance(unit, Nest) and self.round[unit] == round_:
                related = not reads.isdisjoint(unit.steps) or not shared.isdisjoint(unit.reads)
                can_meet = not held_back or unit not in self._awaited
                if related and can_meet and (fitted := unit.fitted(step)):
                    unit.add(fitted)
                    if held_back:
                        self.units.remove(unit)
                        self.units.append(unit)
                    return unit
            held_back |= unit in before
        return None
