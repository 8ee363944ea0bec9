"""Translates the nodes that loops can compute into steps of the loop IR.

A value is inlined into its reader as an expression, unless there is a reason to store it: an op outside the
loops reads it, it is broadcast or reduced, or several readers would each repeat real work.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from onward.ir import DType, Graph, Node, Shape, TensorType, Value, placeholder
from onward.ir.ops.reductions import is_regular, reduced_axes
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOAT32
from onward.passes.fusion.loops.access import Access, Run, View, loop_shape, output_views
from onward.passes.fusion.loops.expressions import (
    Apply,
    Constant,
    Expression,
    Load,
    Step,
    cost_of,
    cuts_in,
    loads_in,
    viewed,
)
from onward.passes.fusion.loops.limits import LoopLimits
from onward.passes.fusion.loops.reductions import Stage, stages

_REDUCTIONS = {"ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
_MAX_SCANNED = 1 << 16  # a constant of up to this size is checked for being a single repeated number


def _is_reshape(node: Node) -> bool:
    return node.op in RESHAPES and is_regular(node) and all(x.static for x in node.operands[1:])


def buffer_of(value: Value) -> Value:
    """The value that owns the memory of `value`: the one before any reshapes."""
    while value.node is not None and _is_reshape(value.node):
        value = value.node.operands[0]
    return value


def _before_widening(value: Value) -> Value:
    """What holds the same numbers in the least memory."""
    cast = value.made_by("Cast")
    return cast.operands[0] if cast and cast.operands[0].nbytes < value.nbytes else value


def trace_steps(graph: Graph, limits: LoopLimits) -> list[Step | Node]:
    """The steps and the unfused nodes, in an order in which they can run. Reshapes are left out."""
    return _Tracer(graph, limits).work


class _Tracer:
    def __init__(self, graph: Graph, limits: LoopLimits) -> None:
        self.work: list[Step | Node] = []
        self._limits = limits
        self._pending: dict[Value, Expression] = {}  # the values that are not in memory
        nodes = [node for node in graph.nodes if not _is_reshape(node)]
        fusible = set(filter(self._is_fusible, nodes))
        self._must_store = set(map(buffer_of, graph.outputs.values()))
        self._readers: dict[Value, set[Node]] = defaultdict(set)
        for node in nodes:
            for buffer in map(buffer_of, node.operands):
                self._readers[buffer].add(node)
                if node not in fusible:
                    self._must_store.add(buffer)
        for node in nodes:
            if node in fusible:
                self._add(node)
            else:
                self.work.append(node)

    def _is_fusible(self, node: Node) -> bool:
        if not node.operands or not is_regular(node) or node.operands[0].dtype not in self._limits.dtypes:
            return False
        if node.op in _REDUCTIONS:
            return node.operands[0].dtype == FLOAT32 and reduced_axes(node) is not None
        if output_views(node) is not None:
            return True
        tensors = (*node.operands, *node.outputs)
        is_plain = all(x.dtype in self._limits.dtypes and min(x.shape, default=1) > 0 for x in tensors)
        return is_plain and self._limits.can_compute(node)

    def _add(self, node: Node) -> None:
        x = node.operands[0]
        if node.op in _REDUCTIONS:
            self._reduce(node)
        elif views := output_views(node):
            if node.outputs[0].size > x.size:
                self._store_if_computed(x)
            for y, view in zip(node.outputs, views, strict=True):
                self._define(y, self._viewed(x, view))
        else:
            self._elementwise(node)

    def _elementwise(self, node: Node) -> None:
        (y,) = node.outputs
        for x in node.operands:
            if x.size < y.size:
                self._store_if_computed(x)
        operands = [self._broadcast(x, y.shape) for x in node.operands]
        if loop_shape(cuts_in(*operands)) is None:  # no loop nest suits all of the loads
            for x in node.operands:
                self._store(x)
            operands = [self._broadcast(x, y.shape) for x in node.operands]
        self._define(y, self._apply(node.op, y.dtype, operands, node.attrs))

    def _apply(
        self, op: str, dtype: DType, operands: Sequence[Expression], attrs: Mapping[str, Any]
    ) -> Apply:
        return Apply(
            op, dtype, tuple(operands), self._limits.op_cost(op) + sum(map(cost_of, operands)), attrs
        )

    def _reduce(self, node: Node) -> None:
        x, (y,), op = node.operands[0], node.outputs, _REDUCTIONS[node.op]
        for stage in stages(x.shape, reduced_axes(node) or (), self._limits.row_piece):
            size = math.prod(stage.kept)
            result = y if size == y.size else placeholder(TensorType(FLOAT32, (size,)))
            if self._can_unroll(stage):
                self._define(y, self._unrolled(x, stage, op))
                return
            if loop_shape(cuts_in(self._expression(x)) | stage.access.cuts) is None:
                self._store(x)
            self.work += self._in_parts(
                Step(result, self._expression(x), x.size, stage.access, node.scope, op)
            )
            x = result
        if x is not y:  # all the reduced axes have size 1
            self._define(y, self._expression(x))

    def _in_parts(self, step: Step) -> list[Step]:
        """Splits a reduction across rows. The parts of each result form a row, so its readers can join in."""
        size, grid = step.result.size, self._limits.grid
        parts = grid.count_parts(step) if grid and step.across_rows else 1
        if parts == 1:
            return [step]
        partials = placeholder(TensorType(FLOAT32, (parts, size)))
        rows = Load(partials, Access.of([Run(size, 1), Run(parts, size)]))
        return [
            replace(step, result=partials, parts=parts),
            replace(step, expression=rows, size=partials.size, access=Access.dense(size).repeated(parts)),
        ]

    def _can_unroll(self, stage: Stage) -> bool:
        """Whether the stage reduces only the axis before the last, which is short."""
        only_that_axis = stage.kept.count(1) == 1 and stage.kept[-2] == 1 < stage.kept[-1]
        return only_that_axis and stage.shape[-2] <= self._limits.max_unrolled_terms

    def _unrolled(self, x: Value, stage: Stage, op: str) -> Expression:
        terms = []
        for i in range(stage.shape[-2]):
            picks = [*map(range, stage.shape[:-2]), range(i, i + 1), range(stage.shape[-1])]
            terms.append(self._viewed(x, partial(Access.sliced, shape=stage.shape, picks=picks)))
        return reduce(lambda total, term: self._apply(op, FLOAT32, (total, term), {}), terms)

    def _define(self, y: Value, expression: Expression) -> None:
        self._pending[y] = expression
        too_costly_to_repeat = len(self._readers[y]) > 1 and not self._is_cheap(expression, y)
        if (
            y in self._must_store
            or too_costly_to_repeat
            or cost_of(expression) > self._limits.max_expression_cost
        ):
            self._store(y)

    def _is_cheap(self, expression: Expression, y: Value) -> bool:
        """Whether recomputing it reads no more memory than loading a stored copy would."""
        large = {load for load in loads_in(expression) if 2 * load.access.footprint > y.size}
        in_order = all(not load.access.runs or load.access.runs[-1].stride == 1 for load in large)
        reads_little = len(large) <= 1
        if (
            self._limits.grid
        ):  # two 16-bit operands are as good as one float32, and a mask is not worth storing
            stored = max(_before_widening(y).dtype.itemsize, 2)
            reads_little = sum(load.dtype.itemsize for load in large) <= stored
        return cost_of(expression) <= self._limits.max_recomputed_cost and reads_little and in_order

    def _store(self, value: Value) -> None:
        buffer = buffer_of(value)
        narrow = _before_widening(buffer) if self._limits.grid else buffer
        if narrow is not buffer and buffer in self._pending and buffer not in self._must_store:
            self._store(narrow)
            self._pending[buffer] = self._apply("Cast", buffer.dtype, [self._expression(narrow)], {})
        elif (expression := self._pending.pop(buffer, None)) is not None:
            scope = buffer.node.scope if buffer.node else ""
            self.work.append(Step(buffer, expression, buffer.size, Access.dense(buffer.size), scope))

    def _store_if_computed(self, value: Value) -> None:
        """Called before a broadcast, which would repeat the computation for each copy."""
        if cost_of(self._expression(value)):
            self._store(value)

    def _expression(self, value: Value) -> Expression:
        buffer = buffer_of(value)
        if buffer in self._pending:
            return self._pending[buffer]
        if buffer.node is None and buffer.array is not None and buffer.size <= _MAX_SCANNED:
            first = buffer.array.flat[0]
            if buffer.array.tobytes() == first.tobytes() * buffer.size:
                return Constant(first)
        return Load(buffer, Access.dense(buffer.size))

    def _broadcast(self, x: Value, shape: Shape) -> Expression:
        if x.size == math.prod(shape):
            return self._expression(x)
        return self._viewed(x, partial(Access.broadcast, shape=x.shape, to=shape))

    def _viewed(self, x: Value, view: View) -> Expression:
        """Stores `x` first if the view does not fit its expression. Any view fits a dense buffer."""
        expression = viewed(self._expression(x), view)
        if expression is None or loop_shape(cuts_in(expression)) is None:
            self._store(x)
            expression = viewed(self._expression(x), view)
        assert expression is not None
        return expression
