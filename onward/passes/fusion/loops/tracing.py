"""Turns the nodes that loops can compute into steps.

A value stays an expression, which its reader takes in, unless there is a reason to store it: an op outside
the loops reads it, it is broadcast or reduced, or several readers would repeat real work.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from onward.backends.cpu.loops.formulas import STORAGE, code_of, cost_of_op, literal
from onward.ir import Graph, Node, Shape, TensorType, Value, ints_of, placeholder, scalar_of
from onward.ir.ops.reductions import is_regular, reduced_axes
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOAT32
from onward.passes.fusion.loops.access import Access, loop_shape
from onward.passes.fusion.loops.expressions import (
    Expression,
    Formula,
    Load,
    Step,
    cost_of,
    cuts_in,
    loads_in,
    viewed,
)
from onward.passes.fusion.loops.reductions import Stage, stages

_REDUCTIONS = {"ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min"}
_MOST_COST, _MOST_COST_REPEATED = 96, 6
_FEW_TERMS = 4
_MOST_SCANNED = 1 << 16  # elements of a literal that may turn out to be all equal

_View = Callable[[Access], Access | None]


def is_reshape(node: Node) -> bool:
    return node.op in RESHAPES and is_regular(node) and all(x.static for x in node.operands[1:])


def buffer_of(value: Value) -> Value:
    """The value whose memory `value` is."""
    while value.node is not None and is_reshape(value.node):
        value = value.node.operands[0]
    return value


def trace_steps(graph: Graph) -> list[Step | Node]:
    """The steps, and the nodes that are left as they are, in an order in which they can run. No reshapes."""
    return _Tracer(graph).work


def _views(node: Node) -> Sequence[_View] | None:
    """For an op that only moves elements, how each output is found in the operand."""
    x, *rest = node.operands
    if x.dtype not in STORAGE or not all(other.static for other in rest):
        return None
    if node.op == "Transpose":
        permutation = node.attrs.get("perm") or range(x.ndim)[::-1]
        return [partial(Access.transposed, shape=x.shape, permutation=permutation)]
    if node.op == "Expand":
        return [partial(Access.broadcast, shape=x.shape, to=node.outputs[0].shape)]
    if node.op in ("Slice", "Split"):
        return [partial(Access.sliced, shape=x.shape, picks=picks) for picks in _picks(node)]
    if node.op == "Gather" and (index := scalar_of(rest[0])) is not None:
        picks, axis = [range(size) for size in x.shape], node.attrs["axis"]
        if -x.shape[axis] <= index < x.shape[axis]:
            start = int(index) % x.shape[axis]
            picks[axis] = range(start, start + 1)
            return [partial(Access.sliced, shape=x.shape, picks=picks)]
    return None


def _picks(node: Node) -> list[list[range]]:
    """The positions that each output of a Slice or a Split keeps."""
    shape = node.operands[0].shape
    picks = [[range(size) for size in y.shape] for y in node.outputs]
    if node.op == "Split":
        axis, start = node.attrs["axis"], 0
        for own in picks:
            own[axis] = range(start, start + len(own[axis]))
            start = own[axis].stop
        return picks
    starts, _, axes, steps = (None if x is None else ints_of(x) for x in (*node.inputs, None, None)[1:5])
    for i, start in enumerate(starts or ()):
        axis, step = axes[i] if axes else i, steps[i] if steps else 1
        first = min(max(start + shape[axis] if start < 0 else start, 0), shape[axis] - 1)
        picks[0][axis] = range(first, first + len(picks[0][axis]) * step, step)
    return picks


def _is_fusible(node: Node) -> bool:
    if not node.operands or not is_regular(node):
        return False
    if node.op in _REDUCTIONS:
        return node.operands[0].dtype == FLOAT32 and reduced_axes(node) is not None
    if code_of(node) is not None:
        return all(size > 0 for x in node.operands for size in x.shape)
    return _views(node) is not None


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self.work: list[Step | Node] = []
        self._pending: dict[Value, Expression] = {}  # the values that are not in memory
        nodes = [node for node in graph.nodes if not is_reshape(node)]
        fusible = set(filter(_is_fusible, nodes))
        self._wanted = set(map(buffer_of, graph.outputs.values()))
        self._readers: dict[Value, set[Node]] = defaultdict(set)
        for node in nodes:
            for buffer in map(buffer_of, node.operands):
                self._readers[buffer].add(node)
                if node not in fusible:
                    self._wanted.add(buffer)
        for node in nodes:
            if node in fusible:
                self._add(node)
            else:
                self.work.append(node)

    def _add(self, node: Node) -> None:
        x = node.operands[0]
        if node.op in _REDUCTIONS:
            self._reduce(node)
        elif (code := code_of(node)) is not None:
            self._define(node.outputs[0], self._formula(node, code))
        else:
            if node.outputs[0].size > x.size:
                self._store_work(x)
            for y, view in zip(node.outputs, _views(node) or (), strict=True):
                self._define(y, self._viewed(x, view))

    def _formula(self, node: Node, code: str) -> Formula:
        (y,) = node.outputs
        for x in node.operands:
            if x.size < y.size:
                self._store_work(x)
        operands = [self._broadcast(x, y.shape) for x in node.operands]
        if loop_shape(cuts_in(*operands)) is None:
            for x in node.operands:
                self._store(x)
            operands = [self._broadcast(x, y.shape) for x in node.operands]
        return Formula(code, y.dtype, tuple(operands), cost_of_op(node) + sum(map(cost_of, operands)))

    def _reduce(self, node: Node) -> None:
        x, (y,), kind = node.operands[0], node.outputs, _REDUCTIONS[node.op]
        for stage in stages(x.shape, reduced_axes(node) or ()):
            size = math.prod(stage.kept)
            result = y if size == y.size else placeholder(TensorType(FLOAT32, (size,)))
            if _is_short(stage):
                self._define(y, self._written_out(x, stage, kind))
                return
            if loop_shape(cuts_in(self._expression(x)) | stage.access.cuts) is None:
                self._store(x)
            self.work.append(Step(result, self._expression(x), x.size, stage.access, node.scope, kind))
            x = result
        if x is not y:  # over axes of size 1
            self._define(y, self._expression(x))

    def _written_out(self, x: Value, stage: Stage, kind: str) -> Expression:
        terms = []
        for i in range(stage.shape[-2]):
            picks = [*map(range, stage.shape[:-2]), range(i, i + 1), range(stage.shape[-1])]
            terms.append(self._viewed(x, partial(Access.sliced, shape=stage.shape, picks=picks)))
        total = terms[0]
        for term in terms[1:]:
            cost = cost_of(total) + cost_of(term) + 1
            total = Formula(f"{kind}_f32({{0}}, {{1}})", FLOAT32, (total, term), cost)
        return total

    def _define(self, y: Value, expression: Expression) -> None:
        self._pending[y] = expression
        repeated = len(self._readers[y]) > 1 and not _is_cheap(expression, y.size)
        if y in self._wanted or repeated or cost_of(expression) > _MOST_COST:
            self._store(y)

    def _store(self, value: Value) -> None:
        buffer = buffer_of(value)
        if (expression := self._pending.pop(buffer, None)) is not None:
            scope = buffer.node.scope if buffer.node else ""
            self.work.append(Step(buffer, expression, buffer.size, Access.dense(buffer.size), scope))

    def _store_work(self, value: Value) -> None:
        """Before a broadcast, which would repeat it."""
        if cost_of(self._expression(value)):
            self._store(value)

    def _expression(self, value: Value) -> Expression:
        buffer = buffer_of(value)
        if buffer in self._pending:
            return self._pending[buffer]
        if buffer.node is None and buffer.array is not None and buffer.size <= _MOST_SCANNED:
            first = buffer.array.flat[0]
            if buffer.array.tobytes() == first.tobytes() * buffer.size:
                return Formula(literal(first), buffer.dtype)
        return Load(buffer, Access.dense(buffer.size))

    def _broadcast(self, x: Value, shape: Shape) -> Expression:
        if x.size == math.prod(shape):
            return self._expression(x)
        return self._viewed(x, partial(Access.broadcast, shape=x.shape, to=shape))

    def _viewed(self, x: Value, view: _View) -> Expression:
        """Any view can be applied to a value that lies in memory."""
        expression = viewed(self._expression(x), view)
        if expression is None or loop_shape(cuts_in(expression)) is None:
            self._store(x)
            expression = viewed(self._expression(x), view)
        assert expression is not None
        return expression


def _is_short(stage: Stage) -> bool:
    """Whether it reduces only the axis before the last, and so few terms that they can be written out."""
    return stage.kept.count(1) == 1 and stage.kept[-2] == 1 < stage.kept[-1] and stage.shape[-2] <= _FEW_TERMS


def _is_cheap(expression: Expression, size: int) -> bool:
    """Whether computing it again reads no more memory than reading it would."""
    large = {load for load in loads_in(expression) if 2 * load.access.footprint > size}
    in_order = all(not load.access.runs or load.access.runs[-1].stride == 1 for load in large)
    return cost_of(expression) <= _MOST_COST_REPEATED and len(large) <= 1 and in_order
