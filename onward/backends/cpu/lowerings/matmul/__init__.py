"""Lowers Gemm and MatMul to kernels that absorb the views before them and a transpose after them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onward.backends.cpu.lowerings.matmul.kernel import call_matmul
from onward.backends.cpu.lowerings.matmul.views import fits, is_contiguous, layout_of, matrices_of
from onward.backends.cpu.lowerings.onednn import MIN_FOR_BFLOAT16, in_bfloat16, multiply
from onward.backends.cpu.machine import Machine
from onward.ir import Graph, Node, Shape, Value, inverse_permutation
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOAT32
from onward.passes.fusion.loops.access import Access
from onward.passes.layout import split_transpose

_MATMULS = ("Gemm", "MatMul", "com.microsoft.FusedMatMul")


@dataclass(frozen=True)
class _Matmul:
    """`alpha * a @ b + beta * addend`, of operands with two axes or more."""

    a: Value
    b: Value
    addend: Value | None
    alpha: float
    beta: float

    @property
    def shape(self) -> Shape:
        batch = np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        return (*batch, self.a.shape[-2], self.b.shape[-1])

    @property
    def worth_bfloat16(self) -> bool:
        """If not, float32 gives the same result on the rounded operands, up to the order of the sums."""
        same_batch = self.a.shape[:-2] == self.b.shape[:-2]
        return same_batch and min(*self.a.shape[-2:], self.b.shape[-1]) >= MIN_FOR_BFLOAT16

    def by_onednn(self, machine: Machine) -> Value | None:
        narrow = in_bfloat16(machine, self.a, self.b) if self.worth_bfloat16 else None
        if not narrow or (y := multiply(machine, *narrow)) is None:
            return None
        y *= self.alpha
        return y if self.addend is None or not self.beta else y + self.addend * self.beta

    def kernel(self, machine: Machine, written: Access, shape: Shape) -> Value:
        (a, of_a), (b, of_b) = (matrices_of(x, (*self.shape[:-2], *x.shape[-2:])) for x in (self.a, self.b))
        addend, of_addend = (None, 1) if self.addend is None else matrices_of(self.addend, self.shape)
        alpha, beta = self.alpha * of_a * of_b, self.beta * of_addend
        return call_matmul(
            machine, a, b, layout_of(written, self.shape), shape, alpha=alpha, addend=addend, beta=beta
        )


def lower_matmuls(graph: Graph, machine: Machine) -> Graph:
    """Afterwards, every matmul of non-empty float32 operands is a kernel."""
    lowered: dict[Value, _Matmul] = {}  # by the old result, or by its only reader's if that is a reshape

    def lower(node: Node, inputs: list[Value | None]) -> Value | None:
        y = node.outputs[0]
        if node.op in _MATMULS and (matmul := _matmul(node, inputs)):
            if (found := matmul.by_onednn(machine)) is not None:
                return found.reshape(y.shape)
            lowered[y] = matmul
            return matmul.kernel(machine, Access.dense(y.size), y.shape)
        x = node.inputs[0] if node.inputs else None
        if x is None or x not in lowered or graph.uses(x) > 1:
            return None
        matmul = lowered[x]
        if node.op in RESHAPES:
            lowered[y] = matmul
        elif node.op == "Transpose":
            back = inverse_permutation(split_transpose(y)[1])
            written = Access.dense(y.size).transposed(y.shape, back)
            if written and is_contiguous(written, matmul.shape):
                return matmul.kernel(machine, written, y.shape)
        return None

    return graph.rewrite(lower).map_bodies(lambda body: lower_matmuls(body, machine))


def _matmul(node: Node, inputs: Sequence[Value | None]) -> _Matmul | None:
    a, b, addend = (*inputs, None)[:3]
    assert a is not None and b is not None
    y, attrs = node.outputs[0], node.attrs
    if y.dtype != FLOAT32 or y.static or not all(map(fits, (a, b, y))):
        return None
    if attrs.get("transBatchA") or attrs.get("transBatchB"):
        return None
    a = a.unsqueeze(0) if a.ndim == 1 else a.mT if attrs.get("transA") else a
    b = b.unsqueeze(1) if b.ndim == 1 else b.mT if attrs.get("transB") else b
    return _Matmul(a, b, addend, attrs.get("alpha", 1), attrs.get("beta", 1))
