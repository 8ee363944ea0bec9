"""Typed values and the nodes that compute them. Both are immutable once made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onward.ir.types import FLOATS, INT64, Array, Shape, TensorType

_serials = itertools.count()
_scope: ContextVar[str] = ContextVar("scope", default="")


class scope:
    """Labels the nodes made inside with the layer that they belong to."""

    __slots__ = ("_name", "_token")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> scope:
        self._token = _scope.set(self._name)
        return self

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)

    def change_to(self, name: str) -> None:
        """Switches the label. This is cheaper than one `with` for each of many nodes."""
        if name is not self._name:
            self._name = name
            _scope.set(name)


def next_serial() -> int:
    """A number above the serial of every node so far, and below that of every later one."""
    return next(_serials)


class Node:
    """One application of an op. `serial` grows with time, so it is a topological order."""

    __slots__ = ("attrs", "inputs", "op", "operands", "outputs", "scope", "serial")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
        static: bool,
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.scope = _scope.get()
        self.serial = next(_serials)
        # The inputs without the optional ones that were left out.
        self.operands: tuple[Value, ...] = (
            tuple(x for x in inputs if x is not None) if None in inputs else self.inputs  # type: ignore[assignment]
        )
        self.outputs: tuple[Value, ...] = (
            (Value(types[0], self, static),)
            if len(types) == 1
            else tuple(Value(type_, self, static) for type_ in types)
        )

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(str(value.type) for value in self.operands)})"


def _operator(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: emit(name, (self, other))[0]


def _reflected(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: emit(name, (other, self))[0]


class Value:
    """A tensor of known dtype and shape: a placeholder, a literal or an output of a node.

    `==` is identity, so that values can be keys; `equal` compares elements.
    """

    __slots__ = ("array", "dtype", "node", "shape", "static", "type")
    __array_ufunc__ = None  # makes NumPy leave `array * value` to `__rmul__`

    def __init__(self, type_: TensorType, node: Node | None = None, static: bool = False) -> None:
        self.type = type_
        self.dtype, self.shape = type_
        self.node = node
        self.static = static  # known at compile time
        self.array: Array | None = None  # the elements of a static value, once they were asked for

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def __repr__(self) -> str:
        return f"<{self.node.op if self.node else 'literal' if self.static else 'input'} {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value; compare it with `is None`")

    __add__, __radd__ = _operator("Add"), _reflected("Add")
    __sub__, __rsub__ = _operator("Sub"), _reflected("Sub")
    __mul__, __rmul__ = _operator("Mul"), _reflected("Mul")
    __truediv__, __rtruediv__ = _operator("Div"), _reflected("Div")
    __matmul__, __rmatmul__ = _operator("MatMul"), _reflected("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")
    equal = _operator("Equal")

    def __pow__(self, other: Operand) -> Value:
        return op.Pow(self, other if isinstance(other, Value) else constant(other, self.dtype))

    def __rpow__(self, other: Operand) -> Value:
        return op.Pow(constant(other, self.dtype), self)

    def __neg__(self) -> Value:
        return op.Neg(self)

    def __abs__(self) -> Value:
        return op.Abs(self)

    def __invert__(self) -> Value:
        return op.Not(self)

    def astype(self, dtype: DTypeLike) -> Value:
        wanted = np.dtype(dtype)
        return (
            self if wanted == self.dtype else op.Cast(self, to=onnx.helper.np_dtype_to_tensor_dtype(wanted))
        )

    def masked(self, keep: Value) -> Value:
        """Zero where `keep` is false. Multiplying is several times faster than `Where`, but keeps NaN."""
        return self * keep.astype(self.dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else op.Reshape(self, _sizes(shape), allowzero=0 in shape)

    def transpose(self, permutation: Sequence[int]) -> Value:
        return self if list(permutation) == list(range(self.ndim)) else op.Transpose(self, perm=permutation)

    def moveaxis(self, source: int, destination: int) -> Value:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.transpose(order)

    @property
    def mT(self) -> Value:
        """The last two axes swapped."""
        return self.moveaxis(-1, -2)

    def expand(self, shape: Sequence[int]) -> Value:
        return self if tuple(shape) == self.shape else op.Expand(self, shape)

    def unsqueeze(self, *axes: int) -> Value:
        return op.Unsqueeze(self, axes) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return op.Squeeze(self, axes) if axes else self

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return op.Slice(self, [start], [stop], [axis], [step])

    def take(self, indices: Operand, axis: int = 0) -> Value:
        return op.Gather(self, indices, axis=axis)

    def reduce(self, kind: str, axes: Axes = None, *, keepdims: bool = False) -> Value:
        """Applies `Reduce<kind>` over `axes`, by default all."""
        chosen = range(self.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
        return op[f"Reduce{kind}"](self, list(chosen), keepdims=keepdims) if chosen else self

    def sum(self, axes: Axes = None, *, keepdims: bool = False) -> Value:
        return self.reduce("Sum", axes, keepdims=keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = False) -> Value:
        return self.reduce("Mean", axes, keepdims=keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = False) -> Value:
        return self.reduce("Max", axes, keepdims=keepdims)

    def sum_to(self, shape: Shape) -> Value:
        """Undoes a broadcast from `shape`."""
        padded = (1,) * (self.ndim - len(shape)) + shape
        spread = [axis for axis, size in enumerate(padded) if size == 1 and self.shape[axis] != 1]
        return self.sum(spread, keepdims=True).reshape(shape)


Operand = Value | Array | float | Sequence[float]
Axes = int | Sequence[int] | None


def placeholder(type_: TensorType) -> Value:
    return Value(type_)


def constant(elements: Any, dtype: DTypeLike | None = None) -> Value:
    array = np.asarray(elements, dtype)
    value = Value(TensorType(array.dtype, array.shape), static=True)
    value.array = array
    return value


@lru_cache(maxsize=1024)
def _sizes(shape: Shape) -> Value:
    return constant(shape, INT64)


def full(type_: TensorType, fill: float) -> Value:
    return constant(fill, type_.dtype).expand(type_.shape)


# Imported last: the operators above call the builder, and the builder makes these values.
from onward.ir.builder import emit, op  # noqa: E402
