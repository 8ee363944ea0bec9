"""Ops that older opsets define differently, and those that the standard dropped but old files hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onward.ir.builder import op
from onward.ir.constants import array_of, ints_of
from onward.ir.ops.indexing import resized
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.schema import REDUCTIONS
from onward.ir.types import INT64
from onward.ir.value import Value, constant

# Attributes that became inputs, in the order of those inputs.
_NOW_INPUTS = {
    **dict.fromkeys((*REDUCTIONS, "Squeeze", "Unsqueeze"), ("axes",)),
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "TopK": ("k",),
}
# (operand, attributes) -> result
RETIRED_ACTIVATIONS: dict[str, Callable[[Value, Mapping[str, Any]], Value]] = {
    "Affine": lambda x, attrs: x * attrs.get("alpha", 1) + attrs.get("beta", 0),
    "ParametricSoftplus": lambda x, attrs: op.Softplus(x * attrs["beta"]) * attrs["alpha"],
    "Scale": lambda x, attrs: x * attrs.get("scale", 1),
    "ScaledTanh": lambda x, attrs: op.Tanh(x * attrs["beta"]) * attrs["alpha"],
}


@importer(*_NOW_INPUTS)
def _attributes_to_inputs(source: SourceNode, x: Value) -> Sequence[Value] | None:
    attrs = dict(source.attrs)
    inputs: list[Any] = [x, *(attrs.pop(name, None) for name in _NOW_INPUTS[source.op])]
    if source.op == "Pad" and (axes := source.optional(3)) is not None:
        return source.emit([*source.optionals(3), axes.astype(INT64)], attrs)  # inference takes no int32
    if len(attrs) == len(source.attrs):
        axes = source.optional(1) if source.op in REDUCTIONS else None
        # An empty list of axes is known even if it is an input of the graph.
        return source.emit(inputs[:1], attrs) if axes is not None and not axes.size else None
    if source.op == "TopK":
        inputs[1] = [inputs[1]]
    if source.op == "Clip" and source.opset < 11:  # the defaults are float32's limits, whatever the type
        inputs[1:] = [
            source.attrs[name] if name in source.node.attributes else None for name in ("min", "max")
        ]
    return source.emit(inputs, attrs)


@importer("Split")
def _split(source: SourceNode, x: Value) -> Sequence[Value]:
    sizes = source.attrs.get("split") or source.optional(1)
    count = len(source.node.outputs)
    if sizes is None:
        length = x.shape[source.attrs["axis"]]
        part = math.ceil(length / count)
        sizes = [min(part, max(length - i * part, 0)) for i in range(count)]
    return source.emit([x, sizes], {"axis": source.attrs["axis"]}, outputs=count)


@importer("Hardmax", "LogSoftmax", "Softmax")
def _over_trailing_axes(source: SourceNode, x: Value) -> Value | None:
    """Before opset 13 these treat all axes from `axis` on as one."""
    axis = source.attrs["axis"]
    if source.opset >= 13 or axis in (-1, x.ndim - 1):
        return None
    return op[source.op](op.Flatten(x, axis=axis), axis=1).reshape(x.shape)


@importer("DFT")
def _dft(
    source: SourceNode, x: Value, length: Value | None = None, axis: Value | None = None
) -> Sequence[Value]:
    attrs = dict(source.attrs)
    if axis is None:
        axis = constant(attrs.pop("axis", -2))
    if attrs["inverse"] and attrs["onesided"] and length is not None and length.static and axis.static:
        # ORT misreads a half spectrum that has more or fewer bins than the length calls for.
        x = resized(x, ints_of(axis)[0], ints_of(length)[0] // 2 + 1)
    return source.emit([x, length, axis], attrs)


@importer("CastLike")
def _cast_like(source: SourceNode, x: Value, like: Value) -> Value:
    return x.astype(like.dtype)


@importer("Conv")
def _without_filled_in_bias(source: SourceNode) -> Sequence[Value] | None:
    """PyTorch computes zeros for a missing bias, and in three dimensions twice too many."""
    bias = source.optional(2)
    if bias is None or not bias.static or not bias.made_by("Expand") or array_of(bias).any():
        return None
    return source.emit(source.inputs[:2], source.attrs)


@importer(*RETIRED_ACTIVATIONS)
def _retired_activation(source: SourceNode, x: Value) -> Value:
    return RETIRED_ACTIVATIONS[source.op](x, source.attrs)


@importer("ImageScaler")
def _image_scaler(source: SourceNode, x: Value) -> Value:
    scale: float = source.attrs.get("scale", 1)
    return x * scale + np.reshape(source.attrs.get("bias", 0), (-1, 1, 1))


@importer("Crop")
def _crop(source: SourceNode, x: Value) -> Value:
    left, top, right, bottom = source.attrs["border"]
    height, width = source.attrs.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return op.Slice(x, [top, left], [top + height, left + width], [2, 3])


@importer("DynamicSlice")
def _dynamic_slice(source: SourceNode) -> Sequence[Value]:
    return source.emit(source.inputs, {}, "Slice")
