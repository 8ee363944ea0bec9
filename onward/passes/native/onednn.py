"""Calls to oneDNN (onednn.h), on float32 or bfloat16 operands. Sums and results are float32."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from onward.ir import Array, Node, Shape, TensorType, Value, Window, array_of, constant, emit
from onward.ir.native import Kernel, Machine, call_kernel, kernel_of
from onward.ir.own_ops import AGAIN
from onward.ir.schema import RESHAPES
from onward.ir.types import BFLOAT16, FLOAT32
from onward.passes.layout import peel, transposed
from onward.passes.native.arguments import arguments, source_of

_REARRANGING = ("Expand", "Slice", "Transpose", *RESHAPES)
_IS_BFLOAT16 = 1  # its place among the arguments


class Kind(IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2
    PRODUCT = 3


class Tensor(NamedTuple):
    """A dense tensor as oneDNN indexes it."""

    sizes: Shape
    strides: Shape
    is_free: bool = False  # if oneDNN may work on a copy in a layout of its choice

    @classmethod
    def stored(cls, shape: Shape, order: Sequence[int] | None = None, *, is_free: bool = False) -> "Tensor":
        """Memory of `shape`, of which oneDNN sees the axes in `order`."""
        axes = range(len(shape)) if order is None else order
        return cls(tuple(shape[i] for i in axes), tuple(math.prod(shape[i + 1 :]) for i in axes), is_free)


def call(
    machine: Machine,
    kind: Kind,
    operands: Sequence[Value],
    tensors: Sequence[Tensor],
    shape: Shape,
    window: Window | None = None,
) -> Value:
    """`tensors` describes the two operands and the result, which has `shape`."""
    fields: list[int | Array] = [kind, operands[0].dtype == BFLOAT16]
    for tensor in tensors:
        fields += [len(tensor.sizes), tensor.is_free, np.array(tensor.sizes), np.array(tensor.strides)]
    if window:
        gaps = np.array(window.dilations) - 1
        fields += [np.array(window.strides), gaps, np.array(window.before), np.array(window.after)]
    kernel = Kernel("oneDNN", source_of("onednn.h", machine), onednn=True)
    return call_kernel(kernel, [arguments(*fields), *operands], [TensorType(FLOAT32, shape)])[0]


def takes_bfloat16(node: Node) -> bool:
    kernel = kernel_of(node)
    return kernel is not None and kernel.onednn and node.operands[1].dtype == BFLOAT16


def in_float32(node: Node, *operands: Value) -> Value:
    """The same call on other bfloat16 operands, which oneDNN gets as float32."""
    fields = array_of(node.operands[0]).copy()
    fields[_IS_BFLOAT16] = False
    inputs = [constant(fields), *(x.astype(FLOAT32) for x in operands)]
    return emit(node.op, inputs, node.attrs, types=[node.outputs[0].type])[0]


def multiply(machine: Machine, a: Value, b: Value) -> Value:
    """`a @ b`, for operands with the same batch axes."""
    (a_data, a_tensor), (b_data, b_tensor) = _matrices(a), _matrices(b)
    result = Tensor.stored((*a_tensor.sizes[:2], b.shape[-1]))
    shape = (*a.shape[:-1], b.shape[-1])
    return call(machine, Kind.PRODUCT, [a_data, b_data], [a_tensor, b_tensor, result], shape)


def _matrices(x: Value) -> tuple[Value, Tensor]:
    """oneDNN's fast kernels read dense matrices, by rows or by columns."""
    is_flipped = peel(x)[1][-2] == x.ndim - 1
    data = transposed(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if is_flipped else x
    shape = (math.prod(x.shape[:-2]), *data.shape[-2:])
    return data, Tensor.stored(shape, (0, 2, 1) if is_flipped else None)


def in_bfloat16(machine: Machine, *operands: Value) -> list[Value] | None:
    """The operands in bfloat16, if the processor multiplies that and mixed precision has rounded them all."""
    narrow = [y for x in operands if machine.bfloat16 and (y := _before_widening(x)) is not None]
    return narrow if len(narrow) == len(operands) else None


def _before_widening(x: Value) -> Value | None:
    if cast := x.made_by("Cast"):
        return cast.operands[0] if cast.operands[0].dtype == BFLOAT16 else None
    node = x.made_by(AGAIN, *_REARRANGING)
    if node is None or not all(other.static for other in node.operands[1:]):
        return None
    narrow = _before_widening(node.operands[0])
    if narrow is None:
        return None
    return emit(node.op, [narrow, *node.inputs[1:]], node.attrs, types=[TensorType(BFLOAT16, x.shape)])[0]
