"""Changing a tensor's dtype, and cutting its gradient."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from onward.frontend.tensor.base import TensorBase, wrap
from onward.frontend.tensor.promotion import as_dtype
from onward.ir.ops.gradients import stop_gradient
from onward.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64

if TYPE_CHECKING:
    from onward.frontend.tensor import Tensor


class Conversion(TensorBase):
    def to(self, dtype: DTypeLike | TensorBase) -> Tensor:
        """Takes a dtype, or a tensor whose dtype to match."""
        return wrap(self.value.astype(dtype.dtype if isinstance(dtype, TensorBase) else as_dtype(dtype)))

    type_as = to

    def detach(self) -> Tensor:
        return wrap(stop_gradient(self.value) if self.value.is_float else self.value)

    def clone(self) -> Tensor:
        """Tensors never change and have no layout, so this costs nothing."""
        return wrap(self.value)

    contiguous = clone

    def is_floating_point(self) -> builtins.bool:
        return self.dtype in FLOATS

    def half(self) -> Tensor:
        return self.to(FLOAT16)

    def float(self) -> Tensor:
        return self.to(FLOAT32)

    def double(self) -> Tensor:
        return self.to(FLOAT64)

    def int(self) -> Tensor:
        return self.to(INT32)

    def long(self) -> Tensor:
        return self.to(INT64)

    def bool(self) -> Tensor:
        return self.to(BOOL)
