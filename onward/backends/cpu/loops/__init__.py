"""The fusion pass: element-wise ops, reductions and the moves between them become generated loops."""

from collections.abc import Sequence
from functools import partial

from onward.backends.cpu.loops.kernels import fused_kernel
from onward.backends.cpu.machine import Machine
from onward.ir import Graph, Node, Shape, TensorType, Value, emit, replay, scope
from onward.ir.ops.kernel import KERNEL, call_kernel
from onward.passes.fusion.loops.expansion import expand_composites
from onward.passes.fusion.loops.nests import Nest, gather
from onward.passes.fusion.loops.tracing import buffer_of, trace_steps

__all__ = ["fuse_loops"]


def fuse_loops(graph: Graph, machine: Machine) -> Graph:
    """Before: simplified, with the marks of recomputation still on. After: not to be simplified again."""
    graph = expand_composites(graph.map_bodies(partial(fuse_loops, machine=machine)))
    units = gather(graph, trace_steps(graph))
    wanted = set(map(buffer_of, graph.outputs.values())).union(*map(_reads, units))
    replaces = {buffer_of(new): old for old, new in graph.updates.items()}
    shapes = _wanted_shapes(graph, units)
    built = _Built()
    for unit in units:
        if isinstance(unit, Node):
            built.add_node(unit)
            continue
        fused = fused_kernel(unit, wanted, replaces, machine)
        if fused.outputs:
            types = [TensorType(y.dtype, shapes.get(y, y.shape)) for y in fused.outputs]
            with scope(fused.scope):
                outputs = call_kernel(fused.kernel, [built.buffer(x) for x in fused.inputs], types)
            built.values.update(zip(fused.outputs, outputs, strict=True))
    return Graph(graph.inputs, {name: built.value(value) for name, value in graph.outputs.items()})


def _reads(unit: Sequence[Nest] | Node) -> set[Value]:
    """The buffers that come from elsewhere."""
    if isinstance(unit, Node):
        return set(map(buffer_of, unit.operands))
    return {x for nest in unit for x in nest.reads} - {y for nest in unit for y in nest.steps}


def _wanted_shapes(graph: Graph, units: Sequence[Sequence[Nest] | Node]) -> dict[Value, Shape]:
    """A kernel makes each result in the shape that spares a Reshape. That of an output would be a copy."""
    read = [x for unit in units if isinstance(unit, Node) and unit.op != KERNEL for x in unit.operands]
    return {buffer_of(value): value.shape for value in (*read, *graph.outputs.values())}


class _Built:
    """The values of the old graph, in the new one."""

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}
        self._reshaped: dict[tuple[Value, Shape], Value] = {}

    def buffer(self, old: Value) -> Value:
        """In any shape, which is all the same to a kernel."""
        return self.values.get(buffer_of(old), buffer_of(old))

    def value(self, old: Value) -> Value:
        key = self.buffer(old), old.shape
        if key not in self._reshaped:
            self._reshaped[key] = key[0].reshape(old.shape)
        return self._reshaped[key]

    def add_node(self, node: Node) -> None:
        with scope(node.scope):
            if node.op == KERNEL:
                inputs = [self.buffer(x) for x in node.operands]
                outputs = emit(KERNEL, inputs, node.attrs, types=[y.type for y in node.outputs])
            else:
                outputs = replay(node, [None if x is None else self.value(x) for x in node.inputs])
        self.values.update(zip(node.outputs, outputs, strict=True))
