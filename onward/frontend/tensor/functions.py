"""Functions that make tensors, and that combine several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onward.errors import ShapeError
from onward.frontend.tensor import Tensor
from onward.frontend.tensor.base import as_value, axis_of, integers
from onward.frontend.tensor.indexing import select
from onward.frontend.tensor.promotion import as_dtype, as_type, promoted
from onward.ir import Value, constant, op
from onward.ir.ops.indexing import iota
from onward.ir.types import FLOAT32, FLOAT64, INT64


def tensor(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A constant with a copy of the elements of an array, a nested list or a number."""
    natural = as_value(data).dtype
    wanted = natural if dtype is None else as_dtype(dtype)
    if isinstance(data, Tensor) or np.isscalar(data):
        return Tensor(as_type(data, wanted))
    return Tensor(constant(np.asarray(data).astype(wanted)))


def full(size: Sequence[int], fill_value: float, *, dtype: DTypeLike | None = None) -> Tensor:
    return tensor(fill_value, dtype).expand(size)


def zeros(*size: int | Sequence[int], dtype: DTypeLike = FLOAT32) -> Tensor:
    return full(integers(size), 0, dtype=dtype)


def ones(*size: int | Sequence[int], dtype: DTypeLike = FLOAT32) -> Tensor:
    return full(integers(size), 1, dtype=dtype)


def full_like(x: Tensor, fill_value: float, *, dtype: DTypeLike | None = None) -> Tensor:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def zeros_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype)


def arange(
    start: float, end: float | None = None, step: float = 1, *, dtype: DTypeLike | None = None
) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    if step == 0 or not np.isfinite([start, end, step]).all():
        raise ShapeError(f"arange cannot go from {start} to {end} in steps of {step}.")
    if all(isinstance(number, int | np.integer) for number in (start, end, step)):
        return Tensor(op.Range(start, end, step)).to(INT64 if dtype is None else dtype)
    positions = iota([max(int(np.ceil((end - start) / step)), 0)]).astype(FLOAT64)
    return Tensor(positions * step + start).to(FLOAT32 if dtype is None else dtype)


def eye(n: int, m: int | None = None, *, dtype: DTypeLike = FLOAT32) -> Tensor:
    return arange(n).unsqueeze(1).eq(arange(n if m is None else m)).to(dtype)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    return Tensor(select(condition, *promoted(x, y)))


def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    parts = _promoted_list(tensors)
    axis = axis_of(Tensor(parts[0]), dim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ShapeError(f"cat needs shapes that agree outside dim {dim}, not {_shapes(parts)}.")
    return Tensor(op.Concat(*parts, axis=axis))


def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    parts = _promoted_list(tensors)
    if len({part.shape for part in parts}) > 1:
        raise ShapeError(f"stack needs equal shapes, not {_shapes(parts)}.")
    return cat([Tensor(part).unsqueeze(dim) for part in parts], dim)


def einsum(equation: str, *operands: Any) -> Tensor:
    listed = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    values, equation = _promoted_list(listed), equation.replace(" ", "")
    try:
        # NumPy checks the equation against the shapes far more strictly than ONNX, and computes nothing here.
        np.einsum_path(equation, *(np.broadcast_to(0, value.shape) for value in values), optimize=False)
    except (IndexError, KeyError, ValueError) as error:
        raise ShapeError(f"einsum {equation!r} does not fit the shapes {_shapes(values)}: {error}") from None
    return Tensor(op.Einsum(*values, equation=equation))


def _promoted_list(tensors: Sequence[Any]) -> list[Value]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise ShapeError(f"A list of at least one tensor is needed, not {tensors!r}.")
    return promoted(*tensors)


def _shapes(values: Sequence[Value]) -> str:
    return " and ".join(str(list(value.shape)) for value in values)
