"""Files in other floating-point types are trained in float32, and exported in their own type."""

import warnings

import numpy as np
import onnx

from onward.errors import OnwardWarning
from onward.ir import Array, DType
from onward.ir.reading import SourceNode
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Precision:
    def __init__(self, *, narrow_doubles: bool) -> None:
        """Without `narrow_doubles`, float64 is kept, as for a file that only computes indices with it."""
        self._replaced = {BFLOAT16, FLOAT16, *([FLOAT64] if narrow_doubles else [])}
        self._codes = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in self._replaced}

    def dtype(self, dtype: DType) -> DType:
        return FLOAT32 if dtype in self._replaced else dtype

    def array(self, array: Array) -> Array:
        return converted(array, self.dtype(array.dtype))

    def retype(self, source: SourceNode) -> None:
        for name in _TYPE_ATTRIBUTES:
            if source.attrs.get(name) in self._codes:
                source.attrs[name] = onnx.TensorProto.FLOAT
        if isinstance(fill := source.attrs.get("value"), np.ndarray):
            source.attrs["value"] = self.array(fill)


def converted(array: Array, dtype: DType, name: str | None = None) -> Array:
    """Casts, and clips numbers that would overflow. If `name` is given, clipping raises a warning."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if dtype.itemsize < array.dtype.itemsize and (overflowed := np.isinf(result) & np.isfinite(array)).any():
        result[overflowed] = np.nextafter(result[overflowed], dtype.type(0))  # from infinity to the largest
        if name is not None:
            message = f"{name!r} outgrew {dtype} and was clipped. Train with a lower learning rate."
            warnings.warn(message, OnwardWarning, stacklevel=2)
    return result
