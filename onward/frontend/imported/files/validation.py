"""Checks a model before anything is built from it. Each problem raises a ValueError."""

import graphlib
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir

from onward.frontend.imported.files.protos import Body, bodies, declarations
from onward.ir.schema import attribute_type, schema_of

# Far above real use: the largest published models have some 100,000 nodes, nest five deep and hold tensors
# of a few billion elements.
MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_ELEMENTS = 1 << 36
# A sparse tensor becomes a dense one inside the protobuf message, which holds 2 GB.
_MAX_SPARSE_ELEMENTS = 1 << 28
_MAX_OPSET = onnx.defs.onnx_opset_version()
_DATA_TYPES = frozenset(onnx.TensorProto.DataType.values())
_CORRUPT = "The file is damaged; fetch or export it again."


def check_proto(proto: onnx.ModelProto) -> None:
    if not proto.graph.output:
        raise ValueError("its graph has no outputs.")
    nodes, opsets = 0, {entry.domain: entry.version for entry in proto.opset_import}
    for body, depth in bodies(proto):
        nodes += len(body.node)
        if depth > MAX_NESTING:
            raise ValueError(f"it nests subgraphs deeper than the limit of {MAX_NESTING}.")
        if nodes > MAX_NODES:
            raise ValueError(f"it has more nodes than the limit of {MAX_NODES:,}.")
        _check_sizes(body)
    _check_text(proto)
    for node in (node for body, _ in bodies(proto) for node in body.node):
        _check_node(node, opsets)


def check_graph(model: onnx_ir.Model) -> None:
    """Also sorts the nodes, if they are out of order."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    _check_functions(model)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if not _is_sorted(graph):
            graph.sort()


def _check_text(message: Any) -> None:
    """Protobuf returns bytes where a name is not UTF-8."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        items = [message.name, message.doc_string]
    else:
        fields = [(f, held) for f, held in message.ListFields() if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE)]
        items = [item for f, held in fields for item in (held if f.is_repeated else [held])]
    for item in items:
        if isinstance(item, bytes):
            raise ValueError(f"the name {item[:40]!r} is not valid text. {_CORRUPT}")
        if not isinstance(item, str):
            _check_text(item)


def _check_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    kinds, required, operands = _signature(op, min(max(opsets.get(node.domain, 1), 1), _MAX_OPSET))
    given = {attribute.name: attribute.type for attribute in node.attribute}
    faults = [f"lacks its attribute {name}" for name in required - given.keys()]
    faults += [f"has a wrong type of {key!r}" for key, kind in given.items() if kinds.get(key, kind) != kind]
    faults += ["lacks an input"] if len(node.input) < operands or not all(node.input[:operands]) else []
    if op == "Cast" and any(a.name == "to" and a.i not in _DATA_TYPES for a in node.attribute):
        faults.append("casts to an unknown type")
    faults += [] if node.output else ["has no output"]
    if faults:
        raise ValueError(f"the node {node.name or op!r} {faults[0]}. {_CORRUPT}")


@cache
def _signature(op: str, opset: int) -> tuple[dict[str, int], set[str], int]:
    """The types of an op's attributes, those that it requires, and how many inputs it must begin with."""
    schema = schema_of(op, opset)
    if schema is None:
        return {}, set(), 0
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return (
        {name: attribute_type(attribute) for name, attribute in schema.attributes.items()},
        {name for name, attribute in schema.attributes.items() if attribute.required},
        len(list(itertools.takewhile(lambda formal: formal.option == single, schema.inputs))),
    )


def _check_sizes(body: Body) -> None:
    for declaration in declarations(body):
        dims = declaration.type.tensor_type.shape.dim
        _check_size(declaration.name, [dim.dim_value for dim in dims if dim.dim_value > 0], MAX_ELEMENTS)
    attributes = [attribute for node in body.node for attribute in node.attribute]
    tensors = [each.t for each in attributes if each.type == each.TENSOR]
    sparse = [each.sparse_tensor for each in attributes if each.type == each.SPARSE_TENSOR]
    if isinstance(body, onnx.GraphProto):
        tensors.extend(body.initializer)
        sparse.extend(body.sparse_initializer)
    for tensor in tensors:
        if tensor.data_type or tensor.name:  # a reference to a function's attribute holds nothing
            _check_size(tensor.name, tensor.dims, MAX_ELEMENTS)
            _check_content(tensor)
    for each in sparse:
        _check_size(each.values.name, each.dims, _MAX_SPARSE_ELEMENTS)


def _check_size(name: str, dims: Sequence[int], limit: int) -> None:
    if min(dims, default=0) < 0:
        raise ValueError(f"the tensor {name!r} has the shape {list(dims)}. {_CORRUPT}")
    if math.prod(dims) > limit:
        raise ValueError(
            f"the tensor {name!r} has the shape {list(dims)}, over the limit of {limit:,} elements."
        )


def _check_content(tensor: onnx.TensorProto) -> None:
    dtype, size = onnx_ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if dtype == onnx_ir.DataType.UNDEFINED:
        raise ValueError(f"the tensor {tensor.name!r} has no element type. {_CORRUPT}")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    if dtype == onnx_ir.DataType.STRING:
        complete = len(tensor.string_data) == size
    elif tensor.HasField("raw_data"):
        complete = len(tensor.raw_data) == math.ceil(size * dtype.bitwidth / 8)
    else:
        found = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        complete = found == size or dtype.bitwidth < 8 or "COMPLEX" in dtype.name
    if not complete:
        raise ValueError(f"the data of {tensor.name!r} do not fill its shape {list(tensor.dims)}. {_CORRUPT}")


def _check_functions(model: onnx_ir.Model) -> None:
    """Counts the nodes as they will be once every call is replaced by its function."""
    if not model.functions:
        return
    ops = {key: Counter(node.op_identifier() for node in f.all_nodes()) for key, f in model.functions.items()}
    try:
        order = list(graphlib.TopologicalSorter({key: ops[key].keys() & ops for key in ops}).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the function {error.args[1][0][1]} calls itself, which ONNX forbids.") from None
    size: dict[onnx_ir.OperatorIdentifier, int] = {}
    for key in order:
        size[key] = 1 + sum(count * size.get(op, 1) for op, count in ops[key].items())
    if sum(size.get(node.op_identifier(), 1) for node in model.graph.all_nodes()) > MAX_NODES:
        raise ValueError(f"its functions expand to more nodes than the limit of {MAX_NODES:,}.")


def _is_sorted(graph: onnx_ir.Graph) -> bool:
    seen: set[onnx_ir.Node | None] = {None}
    in_order = True
    for node in graph.all_nodes():
        for value in filter(None, node.inputs):
            _check_defined(value)
            in_order &= value.producer() in seen
        seen.add(node)
    for value in (value for each in (graph, *graph.subgraphs()) for value in each.outputs):
        if not value.name:
            raise ValueError(f"an output of a graph has no name. {_CORRUPT}")
        _check_defined(value)
    return in_order


def _check_defined(value: onnx_ir.Value) -> None:
    if value.name and value.producer() is None and not value.is_graph_input() and value.const_value is None:
        raise ValueError(f"nothing gives the tensor {value.name!r} a value. {_CORRUPT}")
