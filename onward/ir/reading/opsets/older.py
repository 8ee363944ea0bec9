"""Ops that older opsets define differently from the IR's."""

import math
from collections.abc import Sequence
from typing import Any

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


@importer(*_NOW_INPUTS)
def _attributes_to_inputs(source: SourceNode) -> Sequence[Value] | None:
    attrs = dict(source.attrs)
    inputs: list[Any] = [source.operand(0), *(attrs.pop(name, None) for name in _NOW_INPUTS[source.op])]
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
def _split(source: SourceNode) -> Sequence[Value]:
    x, sizes = source.operand(0), source.attrs.get("split") or source.optional(1)
    count = len(source.node.outputs)
    if sizes is None:
        length = x.shape[source.attrs["axis"]]
        part = math.ceil(length / count)
        sizes = [min(part, max(length - i * part, 0)) for i in range(count)]
    return source.emit([x, sizes], {"axis": source.attrs["axis"]}, outputs=count)


@importer("Hardmax", "LogSoftmax", "Softmax")
def _over_trailing_axes(source: SourceNode) -> Value | None:
    """Before opset 13 these treat all axes from `axis` on as one."""
    x, axis = source.operand(0), source.attrs["axis"]
    if source.opset >= 13 or axis in (-1, x.ndim - 1):
        return None
    return op[source.op](op.Flatten(x, axis=axis), axis=1).reshape(x.shape)


@importer("DFT")
def _dft(source: SourceNode) -> Sequence[Value]:
    attrs, x, length, axis = dict(source.attrs), source.operand(0), source.optional(1), source.optional(2)
    if axis is None:
        axis = constant(attrs.pop("axis", -2))
    if attrs["inverse"] and attrs["onesided"] and length is not None and length.static and axis.static:
        # ORT misreads a half spectrum that has more or fewer bins than the length calls for.
        x = resized(x, ints_of(axis)[0], ints_of(length)[0] // 2 + 1)
    return source.emit([x, length, axis], attrs)


@importer("CastLike")
def _cast_like(source: SourceNode) -> Value:
    return source.operand(0).astype(source.operand(1).dtype)


@importer("Conv")
def _without_filled_in_bias(source: SourceNode) -> Sequence[Value] | None:
    """PyTorch computes zeros for a missing bias, and in three dimensions twice too many."""
    bias = source.optional(2)
    if bias is None or not bias.static or not bias.made_by("Expand") or array_of(bias).any():
        return None
    return source.emit(source.inputs[:2], source.attrs)
