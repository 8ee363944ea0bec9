"""The function bodies with which the standard defines some ops in terms of others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir

from onward.ir.protos import node_proto, type_proto
from onward.ir.schema import schema_of
from onward.ir.value import Value


def has_body(op: str, opset: int) -> bool:
    schema: Any = schema_of(op, opset)  # ONNX's type stubs know nothing of bodies
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def body_of(
    op: str, opset: int, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int
) -> onnx_ir.Graph | None:
    """The body for these operands and attributes, with its own opsets. None if the standard gives none."""
    schema = schema_of(op, opset)
    if schema is None or not has_body(op, opset):
        return None
    call = node_proto(op, inputs, attrs, outputs)
    function = _function(schema, opset, call, inputs)
    if not function.node:
        return None
    _bind(function.node, {attribute.name: attribute for attribute in call.attribute})
    del function.output[outputs:]
    body = onnx_ir.serde.deserialize_function(function).graph
    if schema.domain or "" not in body.opset_imports:  # another domain's bodies state that domain's version
        body.opset_imports[""] = onnx.defs.onnx_opset_version() if schema.domain else opset
    return body


def _function(
    schema: Any, opset: int, call: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        serialized = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    else:
        types = [b"" if x is None else type_proto(x.type).SerializeToString() for x in inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions), call.SerializeToString(), types
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(serialized)
    return function


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Puts the call's attributes where the body refers to them."""
    for node in nodes:
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            else:
                _bind(attribute.g.node, given)
