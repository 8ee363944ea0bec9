"""PyTorch's rules for the dtype of a result."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onward.errors import ShapeError
from onward.frontend.tensor.base import as_value
from onward.ir import DType, Value, constant
from onward.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64

_NUMBER = int | float | np.number | np.bool_


def as_dtype(given: DTypeLike) -> DType:
    try:
        dtype = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biu" and dtype not in FLOATS:
        raise ShapeError(f"{given!r} is not a dtype of a tensor. Use NumPy's, such as 'float32' or np.int64.")
    return dtype


def promoted(*operands: Any, least: DType | None = None) -> list[Value]:
    """The operands in one dtype. `least` replaces a dtype of a lower kind, such as INT64 a boolean."""
    values = [as_value(operand) for operand in operands]
    # Tensors with axes decide first, then those without, and Python's numbers last.
    tiers: list[list[DType]] = [[], [], []]
    for operand, value in zip(operands, values, strict=True):
        if isinstance(operand, _NUMBER):
            tiers[2].append((BOOL, INT64, FLOAT32)[_kind(value.dtype)])
        else:
            tiers[value.ndim == 0].append(value.dtype)
    dtype = max((_widest(tier) for tier in (*tiers, [least or BOOL]) if tier), key=_kind)
    return [
        as_type(operand, dtype) if isinstance(operand, _NUMBER) else value.astype(dtype)
        for operand, value in zip(operands, values, strict=True)
    ]


def as_type(operand: Any, dtype: DType) -> Value:
    """A number goes straight to `dtype`, and not through float32."""
    if not isinstance(operand, _NUMBER):
        return as_value(operand).astype(dtype)
    if dtype not in FLOATS and not np.isfinite(operand):
        raise ShapeError(f"A tensor of {dtype} cannot hold {operand}. Convert it with `.float()` first.")
    with np.errstate(over="ignore"):
        return constant(np.asarray(operand).astype(dtype))


def floating(x: Value) -> Value:
    return x if x.is_float else x.astype(FLOAT32)


def summable(x: Value) -> Value:
    return x if x.is_float else x.astype(INT64)


def comparable(x: Value) -> Value:
    """Widens booleans and integers to int32 or int64, for the ops that pick the largest or smallest."""
    return x if x.is_float or x.dtype == INT64 else x.astype(INT32 if x.dtype.itemsize < 4 else INT64)


def _kind(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def _widest(dtypes: Sequence[DType]) -> DType:
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if len(floats) > 1:
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    return floats.pop() if floats else reduce(np.promote_types, dtypes)
