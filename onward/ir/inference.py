"""The dtype and shape of a node's outputs, worked out as the node is added."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onward.errors import ShapeError, UnsupportedError
from onward.ir.constants import array_of
from onward.ir.ort import run_once
from onward.ir.protos import node_proto
from onward.ir.schema import IR_VERSION, OPSET, REDUCTIONS, schema_of
from onward.ir.types import UNKNOWN, Array, TensorType
from onward.ir.value import Value, constant

# The operands whose elements decide the shape of the result.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
}


class DynamicShapeError(UnsupportedError):
    """The shape of a result depends on data."""


def require_known_shapes(values: Iterable[Value | TensorType | None]) -> None:
    if any(value is not None and UNKNOWN in value.shape for value in values):
        raise UnsupportedError(
            "a Loop stacks a result over a number of trips that depends on the data, but shapes must be "
            "known at compile time. Give the Loop a constant trip count and no early exit, or write each "
            "trip's result into a carried value of a fixed size"
        )


def infer(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int
) -> tuple[TensorType, ...]:
    known = []
    for position in SHAPE_OPERANDS.get(op, ()):
        if position < len(inputs) and (operand := inputs[position]) is not None:
            if not operand.static:
                raise DynamicShapeError(f"the output shape of {op} depends on the data in input {position}")
            known.append((position, _freeze(array_of(operand))))
    types = tuple([None if value is None else value.type for value in inputs])
    return _infer(op, types, freeze_attributes(attrs) if attrs else (), tuple(known), outputs)


def infer_from_data(
    op: str,
    inputs: Sequence[Value | None],
    attrs: Mapping[str, Any],
    outputs: int,
    look: Callable[[Value], Array],
) -> tuple[list[Value | None], Sequence[TensorType]]:
    """Makes literals of the operands that decide shapes. If that is not enough, it runs the op."""
    deciding = (1,) if op == "Compress" else SHAPE_OPERANDS.get(op, ())
    operands = [x if x is None or n not in deciding else constant(look(x)) for n, x in enumerate(inputs)]
    with suppress(DynamicShapeError):
        return operands, infer(op, operands, attrs, outputs)
    node = node_proto(op, [None if x is None else x.type for x in operands], attrs, outputs)
    feeds = {name: look(x) for name, x in zip(node.input, operands, strict=True) if x is not None}
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for n, a in feeds.items()
    ]
    graph = helper.make_graph([node], op, ports, list(map(helper.make_empty_tensor_value_info, node.output)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return operands, [TensorType(array.dtype, array.shape) for array in run_once(model, feeds)]


@lru_cache(maxsize=8192)
def _infer(
    op: str, types: _Types, frozen: _Attributes, known: _Known, outputs: int
) -> tuple[TensorType, ...]:
    require_known_shapes(types)
    attrs = {name: value.thaw() if isinstance(value, _FrozenArray) else value for name, value in frozen}
    if op == "MaxUnpool" and known and types[0] is not None:  # ONNX does not read the stated shape
        return (TensorType(types[0].dtype, tuple(known[0][1].thaw().tolist())),)
    operands = [type_ for type_ in types if type_ is not None]
    try:
        inferred = _ask_onnx(op, types, attrs, known, outputs)
        inferred = (_match_runtime(op, operands, attrs, known, inferred[0]), *inferred[1:])
        _check(op, operands, attrs, inferred[0])
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        reason = re.sub(r"\[\w+\]\s*", "", str(error)).strip()
        raise ShapeError(f"{op} cannot take {' and '.join(map(str, operands))}: {reason}") from None
    return inferred


class _FrozenArray(tuple[Any, ...]):
    """An array as a dictionary key."""

    __slots__ = ()

    def thaw(self) -> Array:
        dtype, shape, elements = self
        return np.array(elements, dtype).reshape(shape)


_Types = tuple[TensorType | None, ...]
_Attributes = tuple[tuple[str, Any], ...]
_Known = tuple[tuple[int, _FrozenArray], ...]  # the elements of the shape operands, by position


def _freeze(array: Array) -> _FrozenArray:
    return _FrozenArray((array.dtype, array.shape, tuple(array.ravel().tolist())))


def freeze_attributes(attrs: Mapping[str, Any]) -> _Attributes:
    """A key that is equal for equal attributes."""
    return tuple(
        (name, _freeze(value) if isinstance(value, np.ndarray) else value)
        for name, value in sorted(attrs.items())
    )


def _ask_onnx(
    op: str, types: _Types, attrs: Mapping[str, Any], known: _Known, outputs: int
) -> tuple[TensorType, ...]:
    # With `ceil_mode`, runtimes drop a window that starts in the padding; ONNX infers that from opset 22 on.
    schema = schema_of(op, 22 if op in ("AveragePool", "LpPool", "MaxPool") else OPSET)
    if schema is None:
        raise UnsupportedError(f"the op {op} is unknown")
    node = node_proto(op, types, attrs, outputs)
    input_types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type_.dtype), type_.shape)
        for name, type_ in zip(node.input, types, strict=True)
        if type_ is not None
    }
    data = {node.input[position]: onnx.numpy_helper.from_array(array.thaw()) for position, array in known}
    found = onnx.shape_inference.infer_node_outputs(
        schema, node, input_types, data, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    return tuple(_concrete(op, found.get(name, onnx.TypeProto()).tensor_type) for name in node.output)


def _concrete(op: str, tensor: onnx.TypeProto.Tensor) -> TensorType:
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        raise DynamicShapeError(f"the output shape of {op} is not known before it runs")
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    return TensorType(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _match_runtime(
    op: str, operands: list[TensorType], attrs: Mapping[str, Any], known: _Known, result: TensorType
) -> TensorType:
    """Where ONNX's inference and ONNX Runtime's kernels disagree on a shape, takes the runtime's."""
    shape = list(result.shape)
    if op == "Resize" and (scales := dict(known).get(2)) is not None:
        for axis, scale in zip(attrs.get("axes") or range(len(shape)), scales.thaw(), strict=False):
            shape[axis] = int(
                scale * np.float32(operands[0].shape[axis])
            )  # in single precision, 10 * 0.7 is 7
    if op == "ConvTranspose" and "SAME" in attrs["auto_pad"] and "output_shape" not in attrs:
        for axis, stride in enumerate(attrs.get("strides") or (1,) * (len(shape) - 2), start=2):
            shape[axis] = min(shape[axis], operands[0].shape[axis] * stride)  # whatever the `output_padding`
    return TensorType(result.dtype, tuple(shape))


def _check(op: str, types: list[TensorType], attrs: Mapping[str, Any], result: TensorType) -> None:
    """Catches the mistakes that ONNX's inference lets through."""
    shapes = [type_.shape for type_ in types]
    if op == "Reshape" and math.prod(shapes[0]) != math.prod(result.shape):
        raise ValueError(f"{math.prod(shapes[0])} elements do not fill the shape {list(result.shape)}")
    if op in ("Conv", "ConvTranspose") and not 2 < len(shapes[0]) == len(shapes[1]):
        raise ValueError("the input and the weight must have the same number of axes, and at least three")
    if op == "Conv" and shapes[0][1] != (expected := shapes[1][1] * attrs["group"]):
        raise ValueError(f"the input has {shapes[0][1]} channels and the weight expects {expected}")
    if op == "Gemm" and not {attrs["transA"], attrs["transB"]} <= {0, 1}:
        raise ValueError("transA and transB must be 0 or 1")
    if op == "Gemm" and shapes[0][1 - attrs["transA"]] != shapes[1][attrs["transB"]]:
        raise ValueError("the inner dimensions differ")
    if "strides" in attrs and (min(result.shape[2:], default=1) < 1 or _overhangs(op, shapes, attrs)):
        raise ValueError("the window is larger than the input")
    if min(result.shape, default=0) < 0:
        raise ValueError(f"the result would have the shape {list(result.shape)}")


def _overhangs(op: str, shapes: list[tuple[int, ...]], attrs: Mapping[str, Any]) -> bool:
    """ONNX rounds toward zero, and so finds one position for a strided window that has none."""
    if op not in ("AveragePool", "Conv", "MaxPool") or attrs.get("ceil_mode") or "SAME" in attrs["auto_pad"]:
        return False
    kernel = attrs.get("kernel_shape") or shapes[1][2:]
    rank = len(kernel)
    pads, dilations = attrs.get("pads") or (0,) * 2 * rank, attrs.get("dilations") or (1,) * rank
    return any(
        (kernel[i] - 1) * dilations[i] >= shapes[0][2 + i] + pads[i] + pads[rank + i] for i in range(rank)
    )
