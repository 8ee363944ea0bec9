"""Walks an onnx-ir graph and adds its nodes to the IR, given values for its inputs."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

from onward.errors import ModelError, OnwardError, UnsupportedError
from onward.ir.builder import emit
from onward.ir.inference import DynamicShapeError
from onward.ir.reading.effects import Effects
from onward.ir.reading.function_bodies import body_of, has_body
from onward.ir.schema import ELEMENTWISE, OPSET, REDUCTIONS, default_attributes, plain, schema_of
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64, DType, TensorType
from onward.ir.value import Value, constant, scope


class Bundle(Value):
    """A sequence of tensors. It exists only while a graph is read; no node takes or gives one."""

    def __init__(self, items: Sequence[Value]) -> None:
        super().__init__(TensorType(np.dtype(object), (len(items),)))
        self.items = tuple(items)


class _Attributes(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ModelError(f"the attribute {name} is missing, so the file is not valid ONNX")


@dataclass
class SourceNode:
    """A node of a file, with IR values for its inputs and the defaults of its own opset in `attrs`."""

    op: str
    opset: int
    inputs: list[Value | None]
    attrs: dict[str, Any]
    node: onnx_ir.Node
    reader: Reader

    @property
    def outputs(self) -> int:
        """How many outputs the node has, without trailing ones that it leaves out."""
        return max((i + 1 for i, output in enumerate(self.node.outputs) if output.name), default=1)

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def operand(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"{self.op} lacks its input {position}, so the file is not valid ONNX")
        return value

    def optionals(self, count: int) -> list[Value | None]:
        return [self.optional(position) for position in range(count)]

    def required(self, count: int) -> list[Value]:
        return [self.operand(position) for position in range(count)]

    def emit(
        self, inputs: Sequence[Any], attrs: Mapping[str, Any], op: str | None = None, outputs: int = 0
    ) -> Sequence[Value]:
        """Adds the node in the IR's opset. Where shapes depend on data, the shapes in the file are used."""
        op, outputs = op or self.op, outputs or self.outputs
        narrow = _newly_allowed_dtypes(op, inputs) if self.opset > OPSET else []
        operands = [x.astype(FLOAT32) if isinstance(x, Value) and x.dtype in narrow else x for x in inputs]
        try:
            results = emit(op, operands, attrs, outputs=outputs)
        except DynamicShapeError:
            declared = [self._declared(output) for output in self.node.outputs[:outputs]]
            types = [t._replace(dtype=FLOAT32) if t.dtype in narrow else t for t in declared if t is not None]
            if not self.reader.trust_shapes or len(types) < len(declared):
                raise
            results = emit(op, operands, attrs, types=types)
        return [y.astype(narrow[0]) if narrow and y.dtype == FLOAT32 else y for y in results]

    def function_body(self) -> list[Value] | None:
        """Adds the op's function body in its place. None if the standard gives it none."""
        return read_body(self.op, self.opset, self.inputs, self.attrs, self.outputs, self.reader.override)

    def _declared(self, output: onnx_ir.Value) -> TensorType | None:
        """A reduction's shape may be stated only after the element-wise function that finishes it."""
        if self.op not in REDUCTIONS:
            return declared_type(output)
        while (type_ := declared_type(output)) is None:
            shape_keepers = (use.node for use in output.uses() if use.idx == 0 and _keeps_shape(use.node))
            if (reader := next(shape_keepers, None)) is None:
                return None
            output = reader.outputs[0]
        return type_._replace(dtype=self.operand(0).dtype)


def _keeps_shape(node: onnx_ir.Node) -> bool:
    return op_of(node) == "CastLike" or (op_of(node) in ELEMENTWISE and len(node.inputs) == 1)


# The node's outputs, or None if the node needs no translation.
Imported = Value | Sequence[Value] | None
Importer = Callable[[SourceNode], Imported]
IMPORTERS: dict[str, Importer] = {}


def importer(*ops: str) -> Callable[[Callable[..., Imported]], Importer]:
    """Registers the translation of ops that the IR's opset lacks or defines differently.

    The function takes the node, then as many of the node's inputs as it names. One without a default must be
    present in the file.
    """

    def register(translate: Callable[..., Imported]) -> Importer:
        _, *formals = inspect.signature(translate).parameters.values()
        getters = [SourceNode.optional if f.default is None else SourceNode.operand for f in formals]

        def with_inputs(source: SourceNode) -> Imported:
            return translate(source, *(get(source, position) for position, get in enumerate(getters)))

        IMPORTERS.update(dict.fromkeys(ops, with_inputs))
        return with_inputs

    return register


class Reader:
    def __init__(
        self,
        opsets: Mapping[str, int],
        values: MutableMapping[onnx_ir.Value, Value],
        *,
        override: Importer | None = None,
        trust_shapes: bool = False,
        effects: Callable[[onnx_ir.Node], Effects] = lambda node: Effects(),
    ) -> None:
        """`values` holds the inputs, and any weights that are not to be literals; it gains every result.

        `override` is tried first on each node. `trust_shapes` says that the inputs have the shapes that
        the file declares, so that its other declarations hold too. `effects` names the state that `override`
        may change in the bodies of a node.
        """
        self.opsets = opsets
        self.values = values
        self.override = override
        self.trust_shapes = trust_shapes
        self.effects = effects

    def nested(self, values: dict[onnx_ir.Value, Value]) -> Reader:
        """A reader for a subgraph, which also sees the values of this one."""
        inner = copy(self)
        inner.values = ChainMap(values, self.values)
        return inner

    def read(self, graph: onnx_ir.Graph, outputs: Sequence[onnx_ir.Value] | None = None) -> list[Value]:
        """Reads the nodes that `outputs`, by default the graph's own, depend on."""
        wanted = graph.outputs if outputs is None else outputs
        nodes = self.needed(graph, wanted)
        for node in nodes:
            try:
                self.read_node(node)
            except OnwardError as error:
                if not self.knows(node):
                    raise self._unknown_ops(nodes) from None
                raise type(error)(f"node {node.name or node.outputs[0].name!r}: {error}") from None
        return [self.value(output) for output in wanted]

    def knows(self, node: onnx_ir.Node) -> bool:
        """Whether the node's op can be read at all."""
        op = op_of(node)
        return op in IMPORTERS or schema_of(op) is not None or has_body(op, self.opsets.get(node.domain, 1))

    def _unknown_ops(self, nodes: Sequence[onnx_ir.Node]) -> UnsupportedError:
        unread = (node for node in reversed(nodes) if node.outputs[0] not in self.values)
        first = {op_of(node): node.name or node.outputs[0].name for node in unread if not self.knows(node)}
        listed = ", ".join(f"{op} (node {name!r})" for op, name in sorted(first.items()))
        return UnsupportedError(
            f"unknown {'ops' if len(first) > 1 else 'op'}: {listed}. Cut the model before, or export it with "
            "standard ops only"
        )

    def needed(self, graph: onnx_ir.Graph, outputs: Sequence[onnx_ir.Value]) -> list[onnx_ir.Node]:
        found: set[onnx_ir.Node] = set()
        pending = list(outputs)
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node not in found and value not in self.values:
                found.add(node)
                pending.extend(operand for operand in node.inputs if operand is not None)
                for attribute in node.attributes.values():
                    if attribute.type == onnx_ir.AttributeType.GRAPH:
                        pending.extend(attribute.as_graph().outputs)
        return [node for node in graph if node in found]

    def read_node(self, node: onnx_ir.Node) -> None:
        op, opset = op_of(node), self.opsets.get(node.domain, 1)
        attrs = default_attributes(op, opset) | {name: _attribute(a) for name, a in node.attributes.items()}
        inputs = [self.value(value) if value is not None and value.name else None for value in node.inputs]
        source = SourceNode(op, opset, inputs, _Attributes(attrs), node, self)
        with scope(node.name or ""):
            outputs = self.override(source) if self.override else None
            outputs = translate(source) if outputs is None else _several(outputs)
        self.values.update(zip(node.outputs, outputs, strict=False))

    def value(self, value: onnx_ir.Value) -> Value:
        if value not in self.values:
            if value.const_value is None:
                raise UnsupportedError(f"nothing gives the tensor {value.name!r} a value")
            self.values[value] = constant(value.const_value.numpy())
        return self.values[value]


def op_of(node: onnx_ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def read_body(
    op: str,
    opset: int,
    inputs: Sequence[Value | None],
    attrs: Mapping[str, Any],
    outputs: int,
    override: Importer | None = None,
) -> list[Value] | None:
    """Adds the op's function body in its place. None if the standard gives it none."""
    body = body_of(op, opset, inputs, attrs, outputs)
    if body is None:
        return None
    values = {formal: x for formal, x in zip(body.inputs, inputs, strict=False) if x is not None}
    for formal in body.inputs:
        if formal not in values:
            formal.replace_all_uses_with(onnx_ir.Value(name=""))
    return Reader(body.opset_imports, values, override=override).read(body)


def translate(source: SourceNode) -> Sequence[Value]:
    """Adds the node through its importer, or else as the standard op that it is."""
    outputs = IMPORTERS[source.op](source) if source.op in IMPORTERS else None
    return _as_standard(source) if outputs is None else _several(outputs)


def _several(outputs: Value | Sequence[Value]) -> Sequence[Value]:
    return [outputs] if isinstance(outputs, Value) else outputs


def _as_standard(source: SourceNode) -> Sequence[Value]:
    schema = schema_of(source.op)
    added = source.attrs.keys() - schema.attributes.keys() if schema and source.opset > OPSET else set()
    # What later opsets add is harmless while it keeps its default.
    defaults = default_attributes(source.op, source.opset)
    changed = sorted(name for name in added if source.attrs[name] != defaults.get(name))
    if schema is None or changed or schema.domain:
        outputs = source.function_body()
        if outputs is not None:
            return outputs
    if schema is None:
        raise UnsupportedError(f"the standard gives {source.op} no function body for these operands")
    if changed:
        raise UnsupportedError(f"{source.op} is supported only with the default {', '.join(changed)}")
    return source.emit(source.inputs, {name: a for name, a in source.attrs.items() if name not in added})


def _newly_allowed_dtypes(op: str, inputs: Sequence[Any]) -> list[DType]:
    """The 16-bit floats among the operands that the op takes only in opsets after the IR's."""
    if (schema := schema_of(op)) is None:
        return []
    allowed = {name for rule in schema.type_constraints for name in rule.allowed_type_strs}
    dtypes = (x.dtype for x in inputs if isinstance(x, Value) and x.dtype in (BFLOAT16, FLOAT16))
    return [dtype for dtype in dtypes if f"tensor({dtype})" not in allowed]


@importer("Constant")
def _constant(source: SourceNode) -> Value:
    ((name, elements),) = source.attrs.items()
    return constant(elements, FLOAT32 if "float" in name else INT64 if "int" in name else None)


def _attribute(attribute: onnx_ir.Attr) -> Any:
    if attribute.type == onnx_ir.AttributeType.TENSOR:
        return np.asarray(attribute.as_tensor().numpy())
    return plain(attribute.value)


def declared_type(value: onnx_ir.Value) -> TensorType | None:
    """The type that the file states for a tensor, if it is complete."""
    if not isinstance(value.type, onnx_ir.TensorType) or value.shape is None or not value.shape.is_static():
        return None
    return TensorType(value.type.dtype.numpy(), value.shape.numpy())
