"""A tensor's shape, dtype and elements, and the checks of arguments that its methods share."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import DTypeLike

from onward.errors import ShapeError
from onward.frontend.tensor.pytorch import refuse_call
from onward.frontend.trace import active_trace, current_trace
from onward.ir import Array, DType, Shape, Value, array_of, constant
from onward.ir.bodies import inside_body
from onward.ir.types import FLOAT32, FLOAT64

Dims = int | Sequence[int] | None


class TensorBase:
    """The part of `Tensor` that makes no new tensor, so that the helpers of its methods can take one."""

    __array_ufunc__ = None  # makes NumPy leave `array * tensor` to `__rmul__`

    def __init__(self, value: Value) -> None:
        self._value = value
        if (trace := active_trace()) and trace.eager and not inside_body():
            trace.array(value)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """PyTorch calls this when one of its functions is given such a tensor."""
        refuse_call(function)

    @property
    def value(self) -> Value:
        return self._value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    @overload
    def size(self) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[axis_of(self, dim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """A copy of the elements. Every conversion to a Python value calls this."""
        if active_trace() is None and self.value.static:
            return array_of(self.value).copy()
        return current_trace().array(self.value).copy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ShapeError(f"{self!r} is not one number. Reduce it first, as with `sum`, `any` or `all`.")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return self.size(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"


def axis_of(x: TensorBase, dim: int, added: int = 0) -> int:
    """`dim` counted from the front, among the axes of `x` and `added` new ones."""
    rank = x.ndim + added
    if not isinstance(dim, Integral) or not -rank <= dim < rank:
        raise ShapeError(f"{x!r} has no dim {dim!r}.")
    return int(dim) % rank


def axes_of(x: TensorBase, dims: Dims) -> list[int]:
    """The dims counted from the front, or all axes if none are named."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    axes = [axis_of(x, dim) for dim in listed]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"The dims {list(listed)} name an axis of {x!r} twice.")
    return axes or list(range(x.ndim))


def as_array(elements: Any) -> Array:
    """An array of anything that NumPy reads. Floats are float32 unless they are narrower."""
    if not hasattr(elements, "__array__") and hasattr(elements, "__dlpack__"):
        elements = np.from_dlpack(elements)
    array = np.asarray(elements.detach() if hasattr(elements, "requires_grad") else elements)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array.astype(FLOAT32) if array.dtype == FLOAT64 else array


def as_value(operand: Any) -> Value:
    if isinstance(operand, TensorBase):
        return operand.value
    array = as_array(operand)
    if array.dtype.kind in "OUSMmc":
        raise ShapeError(f"A tensor, an array or a real number is needed, not a {type(operand).__name__}.")
    return constant(array)


def integers(given: Sequence[Any]) -> Shape:
    """The whole numbers of `f(2, 3)` or of `f((2, 3))`."""
    listed = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    if not all(isinstance(number, Integral) for number in listed):
        raise ShapeError(f"Sizes and dims are whole numbers, but these are {list(listed)}.")
    return tuple(map(int, listed))


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"The shapes {listed} do not broadcast together.") from None
