"""Calls to oneDNN (primitive.h), on float32 or bfloat16 operands. Sums and results are float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from onward.backends.cpu.lowerings.calls import source_of, struct
from onward.backends.cpu.machine import Machine
from onward.ir import Array, DType, Node, Shape, TensorType, Value, Window, constant, emit
from onward.ir.ops.kernel import Kernel, call_kernel, kernel_of
from onward.ir.schema import BARRIER, RESHAPES
from onward.ir.types import BFLOAT16, FLOAT32
from onward.passes.layout import is_column_major, transposed

_REARRANGING = ("Expand", "Slice", "Transpose", *RESHAPES)
MIN_FOR_BFLOAT16 = 16  # of each of a matmul's three sizes


class Kind(IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2
    MATMUL = 3


class Tensor(NamedTuple):
    """A dense tensor as oneDNN indexes it."""

    sizes: Shape
    strides: Shape
    is_free: bool = False  # if oneDNN may work on a copy in a layout of its choice

    @classmethod
    def stored(cls, shape: Shape, order: Sequence[int] | None = None, *, is_free: bool = False) -> "Tensor":
        """A dense tensor of `shape` whose axes oneDNN sees in `order`."""
        axes = range(len(shape)) if order is None else order
        return cls(tuple(shape[i] for i in axes), tuple(math.prod(shape[i + 1 :]) for i in axes), is_free)


@dataclass(frozen=True)
class Primitive:
    kind: Kind
    tensors: tuple[Tensor, Tensor, Tensor]  # the two operands and the result
    dtype: DType  # of the operands
    threads: int
    window: Window | None = None

    def problem(self) -> Array:
        """A `Problem` of primitive.h."""
        fields: list[int | Array] = [self.kind, self.dtype == BFLOAT16]
        for tensor in self.tensors:
            fields += [len(tensor.sizes), tensor.is_free, np.array(tensor.sizes), np.array(tensor.strides)]
        if window := self.window:
            gaps = np.array(window.dilations) - 1
            fields += [np.array(window.strides), gaps, np.array(window.before), np.array(window.after)]
        return struct(*fields)

    def implementation(self, machine: Machine) -> str | None:
        """A name like `brgconv:avx512_core_amx`. Empty if oneDNN has none; None if it cannot be asked."""
        return machine.ask_onednn and machine.ask_onednn(
            _kernel(machine), self.problem().tobytes(), self.threads
        )

    def is_fast(self, machine: Machine, family: str = "") -> bool:
        """oneDNN's reference implementations, and those outside `family`, can be 100 times slower."""
        name = self.implementation(machine)
        return name is None or bool(name and family in name and "ref" not in name)

    def call(self, machine: Machine, operands: Sequence[Value], shape: Shape) -> Value:
        kernel = replace(_kernel(machine), primitives=(self,))
        return call_kernel(kernel, [constant(self.problem()), *operands], [TensorType(FLOAT32, shape)])[0]


@dataclass(frozen=True)
class LibraryKernel(Kernel):
    onednn: bool = True
    primitives: tuple[Primitive, ...] = ()  # all that it runs, so that they can be tested before training


def _kernel(machine: Machine) -> LibraryKernel:
    return LibraryKernel("oneDNN", source_of("onednn/call.h", machine))


def bfloat16_primitives(node: Node) -> list[Primitive]:
    kernel = kernel_of(node)
    primitives = kernel.primitives if isinstance(kernel, LibraryKernel) else ()
    return [primitive for primitive in primitives if primitive.dtype == BFLOAT16]


def multiply(machine: Machine, a: Value, b: Value) -> Value | None:
    """`a @ b`, for operands with the same batch axes. None if oneDNN would be slow."""
    (a_data, a_tensor), (b_data, b_tensor) = _matrices(a), _matrices(b)
    result = Tensor.stored((*a_tensor.sizes[:2], b.shape[-1]))
    primitive = Primitive(Kind.MATMUL, (a_tensor, b_tensor, result), a.dtype, machine.threads)
    if not primitive.is_fast(machine):
        return None
    return primitive.call(machine, [a_data, b_data], (*a.shape[:-1], b.shape[-1]))


def _matrices(x: Value) -> tuple[Value, Tensor]:
    """oneDNN's fast kernels read dense matrices, row-major or column-major."""
    is_flipped = is_column_major(x)
    data = transposed(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if is_flipped else x
    shape = (math.prod(x.shape[:-2]), *data.shape[-2:])
    return data, Tensor.stored(shape, (0, 2, 1) if is_flipped else None)


def in_bfloat16(machine: Machine, *operands: Value) -> list[Value] | None:
    """The operands in bfloat16, if the processor supports it and mixed precision has rounded them all."""
    narrow = [y for x in operands if machine.bfloat16 and (y := _before_widening(x)) is not None]
    return narrow if len(narrow) == len(operands) else None


def _before_widening(x: Value) -> Value | None:
    if cast := x.made_by("Cast"):
        return cast.operands[0] if cast.operands[0].dtype == BFLOAT16 else None
    node = x.made_by(BARRIER, *_REARRANGING)
    if node is None or not all(other.static for other in node.operands[1:]):
        return None
    narrow = _before_widening(node.operands[0])
    if narrow is None:
        return None
    return emit(node.op, [narrow, *node.inputs[1:]], node.attrs, types=[TensorType(BFLOAT16, x.shape)])[0]
