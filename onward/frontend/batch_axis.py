"""Makes one model with a dynamic batch axis out of traces at three batch sizes.

Shapes are concrete while tracing, so the batch size shows only in constants. Those that differ between the
traces are replaced by nodes that compute them from the input's shape.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir

from onward.ir import Array

BATCH = "batch"


class NotUniformError(Exception):
    """The traces differ in a way that cannot be stated as a function of the batch size."""


def with_dynamic_batch(traces: Mapping[int, onnx_ir.Model]) -> onnx_ir.Model:
    """Changes the first of the traces and returns it."""
    sizes, graphs = list(traces), [model.graph for model in traces.values()]
    graph = graphs[0]
    if any(_structure(other) != _structure(graph) for other in graphs[1:]):
        raise NotUniformError("its ops depend on the batch size")
    interface = [(values[0], _dynamic_shape(values, sizes)) for values in _interfaces(graphs)]
    builder = _Builder(graph, next((v for v, shape in interface if shape[:1] == (BATCH,)), None), sizes)
    for literals in list(zip(*(g.initializers.values() for g in graphs), strict=True)):
        arrays = [np.asarray(literal.const_value) for literal in literals]
        if not all(_equal(array, arrays[0]) for array in arrays[1:]):
            literals[0].replace_all_uses_with(builder.compute(arrays))
            graph.initializers.pop(str(literals[0].name))
    if builder.nodes:
        graph.insert_before(graph[0], builder.nodes)
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for body in graph.subgraphs():
        for value in body.inputs:
            value.shape = None
    for value, shape in interface:
        value.shape = onnx_ir.Shape(shape)
    return traces[sizes[0]]


def _equal(a: Array, b: Array) -> bool:
    """Weights are the same memory in every trace, and need not be read."""
    same = a.__array_interface__ == b.__array_interface__
    return same or np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _structure(graph: onnx_ir.Graph) -> list[Any]:
    return [
        (
            node.op_type,
            [value and value.name for value in node.inputs],
            [str(a) for a in node.attributes.values() if a.type != onnx_ir.AttributeType.GRAPH],
        )
        for node in graph.all_nodes()
    ]


def _interfaces(graphs: Sequence[onnx_ir.Graph]) -> list[tuple[onnx_ir.Value, ...]]:
    return list(zip(*([*graph.inputs, *graph.outputs] for graph in graphs), strict=True))


def _dynamic_shape(values: Sequence[onnx_ir.Value], sizes: list[int]) -> tuple[int | str | None, ...]:
    axes = zip(*(value.shape.numpy() for value in values if value.shape is not None), strict=True)
    return tuple(BATCH if list(axis) == sizes else axis[0] if len(set(axis)) == 1 else None for axis in axes)


class _Builder:
    def __init__(self, graph: onnx_ir.Graph, batched: onnx_ir.Value | None, sizes: list[int]) -> None:
        self.nodes: list[onnx_ir.Node] = []
        self._graph, self._batched, self._sizes = graph, batched, sizes
        self._names = (f"{BATCH}/{number}" for number in itertools.count())
        self._rows: onnx_ir.Value | None = None

    def compute(self, arrays: Sequence[Array]) -> onnx_ir.Value:
        """A value that equals each of `arrays` at its batch size."""
        first = arrays[0]
        if all(array.shape == first.shape for array in arrays):
            return self._linear(arrays)
        shape = self._linear([np.array(array.shape) for array in arrays])
        if all((array == first.flat[0]).all() for array in arrays):
            return self._add("Expand", self._literal(first.ravel()[:1]), shape)
        if all(np.array_equal(array.ravel(), np.arange(array.size)) for array in arrays):
            size = self._linear([np.array(array.size, array.dtype) for array in arrays])
            zero, one = (self._literal(np.array(number, first.dtype)) for number in (0, 1))
            return self._add("Reshape", self._add("Range", zero, size, one), shape)
        raise NotUniformError("it holds a constant whose shape depends on the batch size")

    def _linear(self, arrays: Sequence[Array]) -> onnx_ir.Value:
        dtype, (a, b, *_) = arrays[0].dtype, self._sizes
        if dtype.kind in "if":
            slope = np.asarray((arrays[1] - arrays[0]) / (b - a)).astype(dtype)
            offset = np.asarray(arrays[0] - slope * a, dtype)
            lines = [slope * rows + offset for rows in self._sizes]
            if np.allclose(lines, arrays, rtol=1e-6 if dtype.kind == "f" else 0, atol=0):
                rows = self._add("Cast", self._batch(), to=int(onnx_ir.DataType.from_numpy(dtype)))
                return self._add("Add", self._add("Mul", rows, self._literal(slope)), self._literal(offset))
        raise NotUniformError("it holds a constant that is not linear in the batch size")

    def _batch(self) -> onnx_ir.Value:
        if self._batched is None:
            raise NotUniformError("it has no input with a batch axis")
        if self._rows is None:
            self._rows = self._add("Squeeze", self._add("Shape", self._batched, end=1))
        return self._rows

    def _literal(self, array: Array) -> onnx_ir.Value:
        name = next(self._names)
        value = onnx_ir.val(name, const_value=onnx_ir.tensor(array, name=name))
        self._graph.register_initializer(value)
        return value

    def _add(self, op: str, *inputs: onnx_ir.Value, **attrs: int) -> onnx_ir.Value:
        name = next(self._names)
        self.nodes.append(onnx_ir.node(op, inputs, attrs, outputs=[onnx_ir.Value(name=name)], name=name))
        return self.nodes[-1].outputs[0]
