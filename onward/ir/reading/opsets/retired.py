"""Ops that the standard dropped, but that old files hold and ONNX Runtime still runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onward.ir.builder import op
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.value import Value

# (operand, attributes) -> result
ELEMENTWISE: dict[str, Callable[[Value, Mapping[str, Any]], Value]] = {
    "Affine": lambda x, attrs: x * attrs.get("alpha", 1) + attrs.get("beta", 0),
    "ParametricSoftplus": lambda x, attrs: op.Softplus(x * attrs["beta"]) * attrs["alpha"],
    "Scale": lambda x, attrs: x * attrs.get("scale", 1),
    "ScaledTanh": lambda x, attrs: op.Tanh(x * attrs["beta"]) * attrs["alpha"],
}


@importer(*ELEMENTWISE)
def _elementwise(source: SourceNode) -> Value:
    (x,) = source.required(1)
    return ELEMENTWISE[source.op](x, source.attrs)


@importer("ImageScaler")
def _image_scaler(source: SourceNode) -> Value:
    (x,) = source.required(1)
    scale: float = source.attrs.get("scale", 1)
    return x * scale + np.reshape(source.attrs.get("bias", 0), (-1, 1, 1))


@importer("Crop")
def _crop(source: SourceNode) -> Value:
    (x,) = source.required(1)
    left, top, right, bottom = source.attrs["border"]
    height, width = source.attrs.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return op.Slice(x, [top, left], [top + height, left + width], [2, 3])


@importer("DynamicSlice")
def _dynamic_slice(source: SourceNode) -> Sequence[Value]:
    return source.emit(source.inputs, {}, "Slice")
