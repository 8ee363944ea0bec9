"""Constant folding: computes the elements of static values, in NumPy or else in ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir

from onward.errors import ShapeError, UnsupportedError
from onward.ir.ort import run_once
from onward.ir.protos import as_tensor, node_proto, type_proto
from onward.ir.schema import IR_VERSION, OPSET, RESHAPES, default_attributes
from onward.ir.types import Array
from onward.ir.value import Node, Value


def array_of(value: Value) -> Array:
    """The elements of a static value."""
    if not value.static:
        raise UnsupportedError(
            f"a {value.type} operand depends on the data, but must be known at compile time"
        )
    pending = [value]
    while value.array is None:
        node = pending[-1].node
        assert node is not None
        needs = () if node.op in ("Shape", "Size") else node.operands
        if unknown := [operand for operand in needs if operand.array is None]:
            pending.extend(unknown)
        elif pending.pop().array is None:
            for output, array in zip(node.outputs, _compute(node), strict=True):
                output.array = np.asarray(array, output.dtype).reshape(output.shape)
    return value.array


def ints_of(value: Value) -> tuple[int, ...]:
    return tuple(int(element) for element in array_of(value).ravel())


def scalar_of(value: Value | None) -> float | None:
    """The number that a static value of one element holds, else None."""
    if value is None or not value.static or value.size != 1 or value.dtype.kind in "OUS":
        return None
    return float(array_of(value).item())


def _slice(node: Node, x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -x.shape[axis])
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _divide(node: Node, a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _sum(node: Node, x: Array, axes: Array | None = None) -> Any:
    """Sums floats in float64, because a long float32 sum loses digits."""
    named = () if axes is None else tuple(axes.ravel())
    chosen = named if named or node.attrs["noop_with_empty_axes"] else None
    return np.sum(x, chosen, np.float64 if node.outputs[0].is_float else None)


# Shape arithmetic is most of what folds, and a session for each such node would dominate compile time.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*RESHAPES, "Identity"), lambda node, x, *_: x),
    "Add": lambda node, a, b: a + b,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "ConstantOfShape": lambda node, shape: np.full(shape, node.attrs.get("value", np.zeros(1)).item()),
    "Div": _divide,
    "Equal": lambda node, a, b: a == b,
    "Expand": lambda node, x, _: np.broadcast_to(x, node.outputs[0].shape),
    "Gather": lambda node, x, indices: np.take(x, indices, node.attrs["axis"]),
    "Mul": lambda node, a, b: a * b,
    "Neg": lambda node, x: -x,
    "Reciprocal": lambda node, x: 1 / x,
    "ReduceSum": _sum,
    "Slice": _slice,
    "Sqrt": lambda node, x: np.sqrt(x),
    "Sub": lambda node, a, b: a - b,
    "Transpose": lambda node, x: x.transpose(node.attrs.get("perm")),
    "Where": lambda node, condition, a, b: np.where(condition, a, b),
}


def _compute(node: Node) -> list[Any]:
    if node.op == "Shape":
        return [node.operands[0].shape[node.attrs["start"] : node.attrs.get("end")]]
    if node.op == "Size":
        return [node.operands[0].size]
    arrays = [None if value is None else value.array for value in node.inputs]
    with np.errstate(all="ignore"):
        if node.op == "Cast" and all(
            v.is_float or v.dtype.kind in "biu" for v in (*node.operands, *node.outputs)
        ):
            return [array_of(node.operands[0]).astype(node.outputs[0].dtype)]
        if node.op in _IN_NUMPY:
            try:
                return [_IN_NUMPY[node.op](node, *arrays)]
            except IndexError as error:
                raise ShapeError(f"{node}: {error}") from None
    return run_once(_model_of(node), {})


def _model_of(node: Node) -> onnx.ModelProto:
    """A model of this one node, with its operands as initializers. A static node is always a standard op."""
    defaults = default_attributes(node.op)
    attrs = {key: value for key, value in node.attrs.items() if key not in defaults or defaults[key] != value}
    proto = node_proto(node.op, node.inputs, attrs, len(node.outputs))
    model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[onnx.helper.make_opsetid("", OPSET)])
    model.graph.name = node.op
    model.graph.node.append(proto)
    for name, operand in zip(filter(None, proto.input), node.operands, strict=True):
        model.graph.initializer.append(onnx_ir.serde.serialize_tensor(as_tensor(array_of(operand), name)))
    for name, output in zip(proto.output, node.outputs, strict=True):
        model.graph.output.add(name=name, type=type_proto(output.type))
    return model
