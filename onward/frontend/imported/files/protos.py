"""Converts between ModelProto and onnx-ir, which has no map types and no sparse tensors."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir
from onnx import numpy_helper

# A map type is kept in its value's metadata, where it survives cloning and cutting.
_HIDDEN_TYPE = "onward.hidden_type"
_DECLARED = "onward.declared"

Body = onnx.GraphProto | onnx.FunctionProto


def bodies(proto: onnx.ModelProto) -> Iterator[tuple[Body, int]]:
    """Every graph, subgraph and function, with its depth of nesting."""
    pending: list[tuple[Body, int]] = [(proto.graph, 0), *((function, 0) for function in proto.functions)]
    while pending:
        body, depth = pending.pop()
        yield body, depth
        for node in body.node:
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    pending.append((attribute.g, depth + 1))
                elif attribute.type == onnx.AttributeProto.GRAPHS:
                    pending.extend((graph, depth + 1) for graph in attribute.graphs)


def declarations(body: Body) -> list[onnx.ValueInfoProto]:
    interface = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    return [*interface, *body.value_info]


def model_of(proto: onnx.ModelProto) -> onnx_ir.Model:
    """Changes `proto`. The result refers to its tensors."""
    for body, _ in bodies(proto):
        for declaration in declarations(body):
            if _holds_map(declaration.type):
                serialized = declaration.type.SerializeToString().hex()
                declaration.metadata_props.add(key=_HIDDEN_TYPE, value=serialized)
                declaration.ClearField("type")
        _densify(body)
    model = onnx_ir.serde.deserialize_model(proto)
    model.meta[_DECLARED] = {entry.name for body, _ in bodies(proto) for entry in body.value_info}
    return model


def hidden_type(value: onnx_ir.Value) -> onnx.TypeProto | None:
    stored = value.metadata_props.get(_HIDDEN_TYPE)
    return None if stored is None else onnx.TypeProto.FromString(bytes.fromhex(stored))


def model_proto(model: onnx_ir.Model) -> onnx.ModelProto:
    """The inverse of `model_of`. Tensors are copied in, so they must total under 2 GB."""
    proto = onnx_ir.serde.serialize_model(model)
    for body, _ in bodies(proto):
        for declaration in declarations(body):
            for entry in [entry for entry in declaration.metadata_props if entry.key == _HIDDEN_TYPE]:
                declaration.type.ParseFromString(bytes.fromhex(entry.value))
                declaration.metadata_props.remove(entry)
        # onnx-ir declares every initializer, whether the file did or not.
        if isinstance(body, onnx.GraphProto):
            added = {tensor.name for tensor in body.initializer}.difference(model.meta.get(_DECLARED, ()))
            kept = [entry for entry in body.value_info if entry.name not in added]
            del body.value_info[:]
            body.value_info.extend(kept)
    return proto


def _holds_map(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_map(getattr(type_, kind).elem_type)
    return kind in ("map_type", "opaque_type")


def _densify(body: Body) -> None:
    if isinstance(body, onnx.GraphProto):
        body.initializer.extend(_dense(sparse) for sparse in body.sparse_initializer)
        body.ClearField("sparse_initializer")
    for node in body.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "sparse_value":
            dense = _dense(node.attribute[0].sparse_tensor)
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    try:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
    except IndexError as error:
        raise ValueError(f"the sparse tensor {sparse.values.name!r} is damaged ({error}).") from None
    return numpy_helper.from_array(dense, sparse.values.name)
