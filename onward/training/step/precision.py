"""The trainer's `precision` setting."""

import warnings

from onward.backends import Backend
from onward.errors import OnwardError, OnwardWarning
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType

_DTYPES = {"fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def find_precision(name: str) -> DType:
    if not isinstance(name, str) or name.lower() not in _DTYPES:
        raise OnwardError(f"There is no precision {name!r}. Use 'fp32', 'bf16' or 'fp16'.")
    return _DTYPES[name.lower()]


def warn_if_emulated(precision: DType, backend: Backend) -> None:
    if precision != FLOAT32 and not backend.computes_in(precision):
        warnings.warn(
            f"{_NAMES[precision]} brings no speed on the {backend.device.kind.upper()}, where ONNX Runtime "
            "has no such kernels: matmuls get rounded operands, and the work is done in float32.",
            OnwardWarning,
            stacklevel=3,
        )
