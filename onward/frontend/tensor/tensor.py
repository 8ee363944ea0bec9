"""The tensor's methods. Each checks its arguments as PyTorch does, and adds nodes to the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from numpy.typing import DTypeLike

from onward.errors import OnwardError, ShapeError
from onward.frontend.tensor import indexing
from onward.frontend.tensor.base import (
    Dims,
    TensorBase,
    as_value,
    axes_of,
    axis_of,
    broadcast_shape,
    integers,
)
from onward.frontend.tensor.promotion import as_dtype, as_type, comparable, floating, promoted, summable
from onward.ir import DType, Value, emit, op
from onward.ir.ops import formulas
from onward.ir.ops.gradients import stop_gradient
from onward.ir.ops.indexing import flipped
from onward.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64

_Unary = Callable[[Any], "Tensor"]
_Binary = Callable[[Any, Any], "Tensor"]


def _operator(formula: Callable[[Value, Value], Value], least: DType | None = None) -> _Binary:
    return lambda a, b: Tensor(formula(*promoted(a, b, least=least)))


def _reflected(method: _Binary) -> _Binary:
    return lambda a, b: method(b, a)


def _numeric_or_logical(numeric: str, logical: str) -> _Binary:
    return _operator(lambda a, b: op[logical if a.dtype == BOOL else numeric](a, b))


def _of_floats(formula: Callable[[Value], Value]) -> _Unary:
    return lambda x: Tensor(formula(floating(x.value)))


def _keeping_dtype(formula: Callable[[Value], Value]) -> _Unary:
    return lambda x: Tensor(formula(x.value))


def _rounding(kind: str) -> _Unary:
    return _keeping_dtype(lambda x: op[kind](x) if x.is_float else x)


def _converting(dtype: DType) -> _Unary:
    return lambda self: Tensor(self.value.astype(dtype))


class Picked(NamedTuple):
    values: Tensor
    indices: Tensor


class Tensor(TensorBase):
    """Immutable, with a concrete shape and a NumPy dtype."""

    # Operators

    __add__ = add = _numeric_or_logical("Add", "Or")
    __sub__ = sub = _operator(op.Sub)
    __mul__ = mul = _numeric_or_logical("Mul", "And")
    __truediv__ = div = _operator(op.Div, FLOAT32)
    __floordiv__ = _operator(formulas.floor_divide)
    __mod__ = _operator(formulas.remainder)
    __pow__ = pow = _operator(op.Pow, INT64)
    __matmul__ = matmul = mm = bmm = _operator(op.MatMul)
    __and__ = _numeric_or_logical("BitwiseAnd", "And")
    __or__ = _numeric_or_logical("BitwiseOr", "Or")
    __xor__ = _numeric_or_logical("BitwiseXor", "Xor")

    __radd__ = _reflected(__add__)
    __rsub__ = _reflected(__sub__)
    __rmul__ = _reflected(__mul__)
    __rtruediv__ = _reflected(__truediv__)
    __rfloordiv__ = _reflected(__floordiv__)
    __rmod__ = _reflected(__mod__)
    __rpow__ = _reflected(__pow__)
    __rmatmul__ = _reflected(__matmul__)
    __rand__ = _reflected(__and__)
    __ror__ = _reflected(__or__)
    __rxor__ = _reflected(__xor__)

    __lt__ = lt = _operator(op.Less, INT64)
    __le__ = le = _operator(op.LessOrEqual, INT64)
    __gt__ = gt = _operator(op.Greater, INT64)
    __ge__ = ge = _operator(op.GreaterOrEqual, INT64)
    eq = _operator(op.Equal)
    ne = _operator(lambda a, b: ~a.equal(b))

    # Weights are dictionary keys by identity, although `==` compares their elements.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else self.eq(other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else self.ne(other)

    def __neg__(self) -> Tensor:
        return Tensor(-self.value)

    def __pos__(self) -> Tensor:
        return Tensor(self.value)

    def __invert__(self) -> Tensor:
        if self.value.is_float:
            raise ShapeError(f"`~` takes booleans or integers, not {self!r}.")
        return Tensor(~self.value if self.dtype == BOOL else op.BitwiseNot(self.value))

    neg = __neg__

    # Element-wise functions

    __abs__ = abs = _keeping_dtype(op.Abs)
    sign = _keeping_dtype(op.Sign)
    square = _keeping_dtype(lambda x: x * x)
    relu = _keeping_dtype(lambda x: op.Relu(x) if x.is_float else op.Max(x, 0))
    floor = _rounding("Floor")
    ceil = _rounding("Ceil")
    round = _rounding("Round")
    exp = _of_floats(op.Exp)
    expm1 = _of_floats(formulas.expm1)
    log = _of_floats(op.Log)
    log1p = _of_floats(formulas.log1p)
    sqrt = _of_floats(op.Sqrt)
    rsqrt = _of_floats(lambda x: op.Reciprocal(op.Sqrt(x)))
    reciprocal = _of_floats(op.Reciprocal)
    sin = _of_floats(op.Sin)
    cos = _of_floats(op.Cos)
    tanh = _of_floats(op.Tanh)
    sigmoid = _of_floats(op.Sigmoid)
    erf = _of_floats(op.Erf)
    isnan = _of_floats(op.IsNaN)
    isinf = _of_floats(op.IsInf)

    def maximum(self, other: Any) -> Tensor:
        return Tensor(op.Max(*promoted(self, other)))

    def minimum(self, other: Any) -> Tensor:
        return Tensor(op.Min(*promoted(self, other)))

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        if min is None and max is None:
            raise OnwardError("clamp needs a min, a max or both.")
        x, *bounds = promoted(self, *(bound for bound in (min, max) if bound is not None))
        low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
        if all(bound.ndim == 0 for bound in bounds):
            return Tensor(op.Clip(x, low, high))
        x = x if low is None else op.Where(x < low, low, x)
        return Tensor(x if high is None else op.Where(x > high, high, x))

    clip = clamp

    def where(self, condition: Any, other: Any) -> Tensor:
        return Tensor(indexing.select(condition, *promoted(self, other)))

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        if broadcast_shape(self.shape, as_value(mask).shape) != self.shape:
            raise ShapeError(f"The mask is {as_value(mask).type}, which is larger than {self!r}.")
        return Tensor(indexing.select(mask, as_type(value, self.dtype), self.value))

    # Indexing

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(indexing.get_item(self, index))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise OnwardError(
            "A tensor cannot be changed in place. Build a new one with `masked_fill`, `scatter`, "
            "`onward.where` or `onward.cat`; set a weight with `assign`."
        )

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def index_select(self, dim: int, index: Any) -> Tensor:
        indices = indexing.checked(self, as_value(index), self.size(dim))
        return Tensor(self.value.take(indices.reshape((indices.size,)), axis_of(self, dim)))

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        first = start + self.size(dim) if start < 0 else start
        if not 0 <= first <= first + length <= self.size(dim):
            raise ShapeError(f"{self!r} has no {length} elements from {start} along dim {dim}.")
        return Tensor(self.value.slice(axis_of(self, dim), first, first + length))

    def gather(self, dim: int, index: Any) -> Tensor:
        return Tensor(
            op.GatherElements(self.value, indexing.aligned(self, dim, index), axis=axis_of(self, dim))
        )

    def scatter(self, dim: int, index: Any, src: Any) -> Tensor:
        return Tensor(indexing.scatter(self, dim, index, src, "none"))

    def scatter_add(self, dim: int, index: Any, src: Any) -> Tensor:
        return Tensor(indexing.scatter(self, dim, index, src, "add"))

    # Shapes

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = integers(shape)
        stated = math.prod(size for size in sizes if size != -1)
        fits = stated > 0 and self.numel() % stated == 0 if -1 in sizes else stated == self.numel()
        if not fits or sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise ShapeError(
                f"{self!r} has {self.numel()} elements, which do not fit the shape {list(sizes)}."
            )
        # Added even if the shape stays the same, because export compares the traces of several batch sizes.
        return Tensor(op.Reshape(self.value, sizes, allowzero=0 in sizes))

    view = reshape

    def reshape_as(self, other: TensorBase) -> Tensor:
        return self.reshape(other.shape)

    view_as = reshape_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        if not self.ndim:
            return self.reshape(1)
        start, stop = axis_of(self, start_dim), axis_of(self, end_dim) + 1
        if start >= stop:
            raise ShapeError(f"flatten cannot start at dim {start_dim} of {self!r} and end at {end_dim}.")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        axis = axis_of(self, dim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def squeeze(self, dim: Dims = None) -> Tensor:
        return Tensor(self.value.squeeze(*(axis for axis in axes_of(self, dim) if self.shape[axis] == 1)))

    def unsqueeze(self, dim: int) -> Tensor:
        return Tensor(self.value.unsqueeze(axis_of(self, dim, added=1)))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        order = integers(dims)
        if len(order) != self.ndim:
            raise ShapeError(f"{list(order)} is not an order of all the axes of {self!r}.")
        return Tensor(self.value.transpose(axes_of(self, order)))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        swapped = {axis_of(self, dim0): dim1, axis_of(self, dim1): dim0}
        return self.permute([swapped.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: int, destination: int) -> Tensor:
        return Tensor(self.value.moveaxis(axis_of(self, source), axis_of(self, destination)))

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ShapeError(f"{self!r} is not a matrix. Use `.mT`, `transpose` or `permute`.")
        return self.T

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self, *sizes: int | Sequence[int]) -> Tensor:
        wanted = integers(sizes)
        added = len(wanted) - self.ndim
        pairs = list(zip(self.shape, wanted[max(added, 0) :], strict=False))
        shape = (*wanted[:added], *(old if new == -1 else new for old, new in pairs))
        if (
            added < 0
            or min(shape, default=0) < 0
            or any(old != 1 and new not in (old, -1) for old, new in pairs)
        ):
            raise ShapeError(f"{self!r} cannot be expanded to {list(wanted)}.")
        return Tensor(self.value.expand(shape))

    def expand_as(self, other: TensorBase) -> Tensor:
        return self.expand(other.shape)

    def repeat(self, *repeats: int | Sequence[int]) -> Tensor:
        counts = integers(repeats)
        if len(counts) < self.ndim or min(counts, default=0) < 0:
            raise ShapeError(f"{list(counts)} is not a count of repeats for each axis of {self!r}.")
        return Tensor(op.Tile(self.value.unsqueeze(*range(len(counts) - self.ndim)), counts))

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Tensor:
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        axis = axis_of(self, dim) + 1
        return (
            self.unsqueeze(axis)
            .expand(*self.shape[:axis], repeats, *self.shape[axis:])
            .flatten(axis - 1, axis)
        )

    def flip(self, *dims: int | Sequence[int]) -> Tensor:
        x = self.value
        for dim in integers(dims):
            x = flipped(x, axis_of(self, dim))
        return Tensor(x)

    def roll(self, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        x, distances, axes = self.value, integers([shifts]), axes_of(self, dims)
        if len(distances) != len(axes):
            raise ShapeError(f"roll takes one shift for each dim, not {shifts} for {dims}.")
        for shift, axis in zip(distances, axes, strict=True):
            cut = -shift % max(x.shape[axis], 1)
            x = op.Concat(x.slice(axis, cut, x.shape[axis]), x.slice(axis, 0, cut), axis=axis) if cut else x
        return Tensor(x)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        length, sizes = self.size(dim), integers([split_size])
        if not isinstance(split_size, Sequence) and sizes[0] > 0:
            sizes = tuple(min(sizes[0], length - start) for start in range(0, max(length, 1), sizes[0]))
        if sum(sizes) != length or min(sizes, default=-1) < 0:
            raise ShapeError(f"Dim {dim} of {self!r} cannot be split into parts of {split_size}.")
        parts = emit("Split", [self.value, sizes], {"axis": axis_of(self, dim)}, outputs=len(sizes))
        return tuple(map(Tensor, parts))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if chunks < 1:
            raise ShapeError(f"{self!r} cannot be cut into {chunks} chunks.")
        return self.split(-(-self.size(dim) // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return tuple(part.squeeze(dim) for part in self.split(1, dim)) if self.size(dim) else ()

    def tril(self, diagonal: int = 0) -> Tensor:
        return Tensor(op.Trilu(self.value, diagonal, upper=False))

    def triu(self, diagonal: int = 0) -> Tensor:
        return Tensor(op.Trilu(self.value, diagonal, upper=True))

    # Reductions, softmax and sorting

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return Tensor(summable(self.value).sum(axes_of(self, dim), keepdims=keepdim))

    def prod(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return Tensor(summable(self.value).reduce("Prod", axes_of(self, dim), keepdims=keepdim))

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return Tensor(floating(self.value).mean(axes_of(self, dim), keepdims=keepdim))

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Tensor:
        return Tensor(floating(self.value).reduce("LogSumExp", axes_of(self, dim), keepdims=keepdim))

    def var(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: int | None = None
    ) -> Tensor:
        x, axes = floating(self.value), axes_of(self, dim)
        centred = x - x.mean(axes, keepdims=True)
        freedom = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
        return Tensor((centred * centred).sum(axes, keepdims=keepdim) / max(freedom, 0))

    def std(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: int | None = None
    ) -> Tensor:
        return Tensor(formulas.root(self.var(dim, unbiased, keepdim, correction=correction).value, 2))

    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
        x, axes = floating(self.value), axes_of(self, dim)
        if isinstance(p, str) or p <= 0:
            raise ShapeError(f"norm takes a p above 0, not {p!r}.")
        if p in (1, 2) and axes:
            return Tensor(x.reduce(f"L{int(p)}", axes, keepdims=keepdim))
        if p == math.inf:
            return Tensor(abs(x).max(axes, keepdims=keepdim))
        return Tensor(formulas.root((abs(x) ** p).sum(axes, keepdims=keepdim), p))

    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return Tensor(self.value.astype(BOOL).astype(INT32).sum(axes_of(self, dim), keepdims=keepdim) > 0)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return ~Tensor(~self.value.astype(BOOL)).any(dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Elements that tie share the gradient."""
        return self._extreme("Max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._extreme("Min", dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._position("Max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._position("Min", dim, keepdim)

    def max(self, dim: int | TensorBase | None = None, keepdim: bool = False) -> Any:
        """The largest element; along `dim`, the values and their first indices; or the larger of two."""
        return self._pick("Max", dim, keepdim)

    def min(self, dim: int | TensorBase | None = None, keepdim: bool = False) -> Any:
        return self._pick("Min", dim, keepdim)

    def softmax(self, dim: int) -> Tensor:
        return Tensor(op.Softmax(floating(self.value), axis=axis_of(self, dim)))

    def log_softmax(self, dim: int) -> Tensor:
        return Tensor(op.LogSoftmax(floating(self.value), axis=axis_of(self, dim)))

    def cumsum(self, dim: int) -> Tensor:
        return Tensor(op.CumSum(summable(self.value), axis_of(self, dim)))

    def topk(self, k: int, dim: int = -1, largest: bool = True) -> Picked:
        if not 0 <= k <= self.size(dim):
            raise ShapeError(f"{self!r} has no {k} elements along dim {dim}.")
        attrs = {"axis": axis_of(self, dim), "largest": largest}
        values, indices = emit("TopK", [comparable(self.value), [k]], attrs, outputs=2)
        return Picked(Tensor(values.astype(self.dtype)), Tensor(indices))

    def sort(self, dim: int = -1, descending: bool = False) -> Picked:
        return self.topk(self.size(dim), dim, descending)

    def argsort(self, dim: int = -1, descending: bool = False) -> Tensor:
        return self.sort(dim, descending).indices

    def _extreme(self, kind: str, dim: Dims, keepdim: bool) -> Tensor:
        return Tensor(
            comparable(self.value).reduce(kind, axes_of(self, dim), keepdims=keepdim).astype(self.dtype)
        )

    def _position(self, kind: str, dim: int | None, keepdim: bool) -> Tensor:
        x = comparable(self.value)
        if dim is None:
            return Tensor(op[f"Arg{kind}"](x.reshape((-1,))).reshape((1,) * x.ndim if keepdim else ()))
        return Tensor(op[f"Arg{kind}"](x, axis=axis_of(self, dim), keepdims=keepdim))

    def _pick(self, kind: str, dim: int | TensorBase | None, keepdim: bool) -> Tensor | Picked:
        if dim is None:
            return self._extreme(kind, None, keepdim=False)
        if isinstance(dim, TensorBase):
            return Tensor(op[kind](*promoted(self, dim)))
        axis = axis_of(self, dim)
        indices = self._position(kind, axis, keepdim=True).value
        picked = op.GatherElements(self.value, indices, axis=axis), indices
        return Picked(*(Tensor(part if keepdim else part.squeeze(axis)) for part in picked))

    # Conversions. These come last, because `float`, `int` and `bool` hide the built-in types from here on.

    def to(self, dtype: DTypeLike | TensorBase) -> Tensor:
        """Takes a dtype, or a tensor whose dtype to match."""
        return Tensor(self.value.astype(dtype.dtype if isinstance(dtype, TensorBase) else as_dtype(dtype)))

    type_as = to

    def detach(self) -> Tensor:
        return Tensor(stop_gradient(self.value) if self.value.is_float else self.value)

    def clone(self) -> Tensor:
        """Tensors never change and have no layout, so this costs nothing."""
        return Tensor(self.value)

    contiguous = clone

    def is_floating_point(self) -> bool:
        return self.dtype in FLOATS

    half = _converting(FLOAT16)
    float = _converting(FLOAT32)
    double = _converting(FLOAT64)
    int = _converting(INT32)
    long = _converting(INT64)
    bool = _converting(BOOL)
