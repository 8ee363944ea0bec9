"""Turns Gemm and MatMul into kernels that read views, and write in the order that the next op wants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onward.backends.cpu.lowerings.matmul.contraction import contract
from onward.backends.cpu.lowerings.matmul.views import fits, is_contiguous, layout_of, matrices_of
from onward.backends.cpu.lowerings.onednn import LEAST_FOR_BFLOAT16, in_bfloat16, multiply
from onward.backends.cpu.machine import Machine
from onward.ir import Graph, Node, Shape, Value, inverse_permutation
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOAT32
from onward.passes.fusion.loops.access import Access
from onward.passes.layout import peel

_PRODUCTS = ("Gemm", "MatMul", "com.microsoft.FusedMatMul")


@dataclass(frozen=True)
class _Product:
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
        """In float32, rounded operands give the same result but for the order of the sums."""
        same_batch = self.a.shape[:-2] == self.b.shape[:-2]
        return same_batch and min(*self.a.shape[-2:], self.b.shape[-1]) >= LEAST_FOR_BFLOAT16

    def by_library(self, machine: Machine) -> Value | None:
        narrow = in_bfloat16(machine, self.a, self.b) if self.worth_bfloat16 else None
        if not narrow or (y := multiply(machine, *narrow)) is None:
            return None
        y *= self.alpha
        return y if self.addend is None or not self.beta else y + self.addend * self.beta

    def kernel(self, machine: Machine, written: Access, shape: Shape) -> Value:
        (a, of_a), (b, of_b) = (matrices_of(x, (*self.shape[:-2], *x.shape[-2:])) for x in (self.a, self.b))
        addend, of_addend = (None, 1) if self.addend is None else matrices_of(self.addend, self.shape)
        alpha, beta = self.alpha * of_a * of_b, self.beta * of_addend
        return contract(
            machine, a, b, layout_of(written, self.shape), shape, alpha=alpha, addend=addend, beta=beta
        )


def lower_matmuls(graph: Graph, machine: Machine) -> Graph:
    """After: every product of float32 operands that are not empty is a kernel."""
    lowered: dict[Value, _Product] = {}  # by the old result, or by its only reader's if that is a reshape

    def lower(node: Node, inputs: list[Value | None]) -> Value | None:
        y = node.outputs[0]
        if node.op in _PRODUCTS and (product := _product(node, inputs)):
            if (found := product.by_library(machine)) is not None:
                return found.reshape(y.shape)
            lowered[y] = product
            return product.kernel(machine, Access.dense(y.size), y.shape)
        x = node.inputs[0] if node.inputs else None
        if x is None or x not in lowered or graph.uses(x) > 1:
            return None
        product = lowered[x]
        if node.op in RESHAPES:
            lowered[y] = product
        elif node.op == "Transpose":
            back = inverse_permutation(peel(y)[1])
            written = Access.dense(y.size).transposed(y.shape, back)
            if written and is_contiguous(written, product.shape):
                return product.kernel(machine, written, y.shape)
        return None

    return graph.rewrite(lower).map_bodies(lambda body: lower_matmuls(body, machine))


def _product(node: Node, inputs: Sequence[Value | None]) -> _Product | None:
    a, b, addend = (*inputs, None)[:3]
    assert a is not None and b is not None
    y, attrs = node.outputs[0], node.attrs
    if y.dtype != FLOAT32 or y.static or not all(map(fits, (a, b, y))):
        return None
    if attrs.get("transBatchA") or attrs.get("transBatchB"):
        return None
    a = a.unsqueeze(0) if a.ndim == 1 else a.mT if attrs.get("transA") else a
    b = b.unsqueeze(1) if b.ndim == 1 else b.mT if attrs.get("transB") else b
    return _Product(a, b, addend, attrs.get("alpha", 1), attrs.get("beta", 1))
