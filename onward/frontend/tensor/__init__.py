"""The tensor that a `forward` sees: a graph value with PyTorch's methods."""

from onward.frontend.tensor.base import as_array, as_value
from onward.frontend.tensor.tensor import Tensor

__all__ = ["Tensor", "as_array", "as_value"]
