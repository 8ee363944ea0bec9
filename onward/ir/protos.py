"""Converts types, arrays, attributes and single nodes to ONNX's protobuf messages."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper

from onward.ir.schema import attribute_type, schema_of, split_domain
from onward.ir.types import UNKNOWN, Array, TensorType


@lru_cache(maxsize=1024)
def type_proto(type_: TensorType) -> onnx.TypeProto:
    """The result is shared between callers, so it must be copied and not changed."""
    shape = [None if size == UNKNOWN else int(size) for size in type_.shape]
    return helper.make_tensor_type_proto(int(onnx_ir.DataType.from_numpy(type_.dtype)), shape)


def as_tensor(array: Array, name: str) -> onnx_ir.TensorProtocol:
    if array.dtype.kind in "OUS":
        return onnx_ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array.astype(object), name))
    return onnx_ir.Tensor(array, name=name)


def attribute_proto(op: str, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        return onnx_ir.serde.serialize_attribute(onnx_ir.AttrTensor(name, onnx_ir.tensor(value)))
    schema = schema_of(op)
    declared = schema.attributes.get(name) if schema else None
    kind = onnx_ir.AttributeType(attribute_type(declared)) if declared else None
    return onnx_ir.serde.serialize_attribute(onnx_ir.convenience.convert_attribute(name, value, kind))


def node_proto(op: str, inputs: Sequence[object], attrs: Mapping[str, Any], outputs: int) -> onnx.NodeProto:
    """A node on its own, with made-up names. An input that is None gets the empty name of an absent one."""
    domain, op_type = split_domain(op)
    names = ["" if given is None else f"input{position}" for position, given in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"output{i}" for i in range(outputs)], domain=domain)
    node.attribute.extend(attribute_proto(op, name, value) for name, value in attrs.items())
    return node
