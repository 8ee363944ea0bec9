"""Writes a graph as an ONNX model. Filling in the protobuf directly is several times faster than onnx-ir."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir

from onward.errors import UnsupportedError
from onward.ir.graph import Graph
from onward.ir.protos import as_tensor, attribute_proto, type_proto
from onward.ir.schema import IR_VERSION, OPSET, default_attributes, split_domain
from onward.ir.types import Array
from onward.ir.value import Node, Value

# Ops that need a later version of their domain than 1. Version 5 of ai.onnx.ml drops the two older ensembles.
_VERSIONS = {
    "ai.onnx.ml.TreeEnsemble": 5,
    "ai.onnx.ml.TreeEnsembleClassifier": 3,
    "ai.onnx.ml.TreeEnsembleRegressor": 3,
}


def to_proto(graph: Graph, literal_names: Mapping[Value, str] | None = None) -> onnx.ModelProto:
    """Literals become initializers, under `literal_names` where given."""
    proto, arrays = outline(graph, literal_names)
    for initializer in proto.graph.initializer:
        fill(initializer, arrays[initializer.name])
    return proto


def to_model(graph: Graph, literal_names: Mapping[Value, str] | None = None) -> onnx_ir.Model:
    """Like `to_proto`, but as an onnx-ir model, which copies no literal and so may hold more than 2 GB."""
    proto, arrays = outline(graph, literal_names)
    model = onnx_ir.serde.deserialize_model(proto)
    for name, array in arrays.items():
        model.graph.initializers[name].const_value = as_tensor(array, name)
    return model


def outline(
    graph: Graph, literal_names: Mapping[Value, str] | None = None
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model with initializers that hold no elements yet, and those elements by name."""
    proto = onnx.ModelProto(ir_version=IR_VERSION, producer_name="onward")
    writer = _Writer(graph, literal_names or {})
    writer.graph(proto.graph, graph, list(graph.inputs), [], list(graph.outputs))
    for name, array in writer.arrays.items():
        data_type = onnx_ir.DataType.from_numpy(array.dtype)
        proto.graph.initializer.add(name=name, dims=array.shape, data_type=int(data_type))
    for domain, version in writer.opsets.items():
        proto.opset_import.add(domain=domain, version=version)
    return proto, writer.arrays


def require_standard(domains: Iterable[str], what: str) -> None:
    if foreign := sorted(set(domains) - {"", "ai.onnx.ml"}):
        raise UnsupportedError(
            f"{what} needs ops of {', '.join(map(repr, foreign))}, which are not standard."
        )


def fill(initializer: onnx.TensorProto, array: Array) -> None:
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and np.little_endian:
        initializer.raw_data = array.tobytes()
    else:
        initializer.CopyFrom(onnx_ir.serde.serialize_tensor(as_tensor(array, initializer.name)))


class _Writer:
    def __init__(self, graph: Graph, literal_names: Mapping[Value, str]) -> None:
        self.arrays: dict[str, Array] = {}
        self.opsets = {"": OPSET}
        self._literals: dict[Value, str] = {}
        self._attributes: dict[tuple[str, str, str], onnx.AttributeProto] = {}
        self._literal_names = literal_names
        self._taken = {*graph.inputs, *graph.outputs, *literal_names.values()}
        self._numbers = itertools.count()

    def graph(
        self,
        proto: onnx.GraphProto,
        graph: Graph,
        inputs: Sequence[str],
        captured: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        names: dict[Value | None, str] = dict(zip(graph.inputs.values(), [*inputs, *captured], strict=True))
        names[None] = ""
        for name, value in zip(inputs, graph.inputs.values(), strict=False):
            proto.input.add(name=name, type=type_proto(value.type))
        returned = list(zip(outputs, graph.outputs.values(), strict=True))
        first_names = {value: name for name, value in reversed(returned)}
        for node in graph.nodes:
            for value in node.outputs:
                names[value] = first_names.get(value) or self._fresh(node.op)
                if value not in first_names:
                    proto.value_info.add(name=names[value], type=type_proto(value.type))
            operands = [names[value] if value in names else self._literal(value) for value in node.inputs]
            self._node(proto, node, operands, [names[value] for value in node.outputs])
        for name, value in returned:
            source = names.get(value) or self._literal(value)
            if source != name:  # an input, a literal or a value that is returned twice
                proto.node.add(
                    op_type="Identity", input=[source], output=[name], name=self._fresh("Identity")
                )
            proto.output.add(name=name, type=type_proto(value.type))
        proto.name = self._fresh("graph")

    def _node(self, graph: onnx.GraphProto, node: Node, inputs: list[str], outputs: list[str]) -> None:
        own = len(inputs) - node.attrs.get("captured", 0)
        domain, op_type = split_domain(node.op)
        name = self._fresh(f"{node.scope}/{op_type}")
        proto = graph.node.add(op_type=op_type, input=inputs[:own], output=outputs, name=name)
        if domain:
            proto.domain = domain
            self.opsets[domain] = max(self.opsets.get(domain, 1), _VERSIONS.get(node.op, 1))
        defaults = default_attributes(node.op)
        for key, value in node.attrs.items():
            if isinstance(value, Graph):
                self._body(
                    proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g, value, inputs[own:]
                )
            elif key != "captured" and not (key in defaults and defaults[key] == value):
                proto.attribute.append(self._attribute(node.op, key, value))

    def _attribute(self, op: str, name: str, value: Any) -> onnx.AttributeProto:
        first = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(first, int | float | str):
            return attribute_proto(op, name, value)
        key = (op, name, repr(value))  # `repr` keeps 1 and 1.0 apart
        if key not in self._attributes:
            self._attributes[key] = attribute_proto(op, name, value)
        return self._attributes[key]

    def _body(self, proto: onnx.GraphProto, body: Graph, captured: Sequence[str]) -> None:
        inputs = [self._fresh(name) for name in list(body.inputs)[: len(body.inputs) - len(captured)]]
        self.graph(proto, body, inputs, captured, [self._fresh(name) for name in body.outputs])

    def _literal(self, value: Value | None) -> str:
        if value not in self._literals:
            if value is None or value.array is None:
                raise ValueError(f"the graph reads {value!r}, which is not among its inputs")
            name = self._literals[value] = self._literal_names.get(value) or self._fresh("constant")
            self.arrays[name] = value.array
        return self._literals[value]

    def _fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._taken:
            pass
        return name
