"""The function bodies with which the standard defines some ops in terms of others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper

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
    names = ["" if value is None else f"input{position}" for position, value in enumerate(inputs)]
    call = helper.make_node(schema.name, names, [f"output{i}" for i in range(outputs)], domain=schema.domain)
    call.attribute.extend(_attribute(schema, name, value) for name, value in attrs.items())
    function = _function(schema, opset, call, inputs)
    if not function.node:
        return None
    _bind(function.node, {attribute.name: attribute for attribute in call.attribute})
    formals = [
        [helper.make_empty_tensor_value_info(n) for n in ns] for ns in (function.input, function.output)
    ]
    body = onnx_ir.serde.deserialize_graph(
        helper.make_graph(function.node, op, formals[0], formals[1][:outputs])
    )
    body.opset_imports.update({entry.domain: entry.version for entry in function.opset_import})
    if schema.domain or "" not in body.opset_imports:  # another domain's bodies state that domain's version
        body.opset_imports[""] = onnx.defs.onnx_opset_version() if schema.domain else opset
    return body


def _attribute(schema: Any, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, onnx.numpy_helper.from_array(value))
    if isinstance(value, onnx_ir.Graph):
        return helper.make_attribute(name, onnx_ir.to_proto(value))
    declared = schema.attributes.get(name)
    return helper.make_attribute(name, value, attr_type=int(declared.type) if declared else None)


def _function(
    schema: Any, opset: int, call: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    function = onnx.FunctionProto()
    if schema.has_function:
        function.ParseFromString(
            schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
        )
        return function
    types = [
        onnx.TypeProto()
        if value is None
        else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for value in inputs
    ]
    function.ParseFromString(
        schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [type_.SerializeToString() for type_ in types],
        )
    )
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
