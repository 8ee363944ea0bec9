"""The determinant, whose gradient is the matrix of cofactors."""

import math

import numpy as np

from onward.ir import TensorType, Value, constant, full, op
from onward.ir.ops.indexing import iota
from onward.ir.types import BOOL, FLOAT32, FLOAT64
from onward.passes.autodiff.registry import define

# Stands in for a pivot of zero. The determinant and the inverse then scale against each other, so their
# product is right for a singular matrix too.
_TINY_PIVOT = 1e-30


def _cofactors(matrices: Value) -> Value:
    """Determinant times transposed inverse, by Gauss-Jordan elimination: ONNX has no op for an inverse."""
    count, size, _ = matrices.shape
    work = op.Concat(matrices, constant(np.eye(size)).expand(matrices.shape), axis=2)
    rows, used = iota([size, 1]), full(TensorType(BOOL, (count, size, 1)), False)
    determinant, pivot_rows = constant(1.0), []
    for k in range(size):
        column = work.slice(2, k, k + 1)
        largest = op.ArgMax(op.Where(used, -1, abs(column).astype(FLOAT32)), axis=1)
        chosen = rows.equal(largest)
        row = work.masked(chosen).sum(1, keepdims=True)
        pivot = row.slice(2, k, k + 1)
        pivot = op.Where(pivot.equal(0), _TINY_PIVOT, pivot)
        work = op.Where(chosen, row / pivot, work - column * (row / pivot))
        skipped = ((rows < largest) & ~used).astype(FLOAT64).sum(1, keepdims=True)
        determinant = determinant * pivot * (-1) ** skipped
        used = used | chosen
        pivot_rows.append(chosen.astype(FLOAT64))
    return determinant * (work.slice(2, size, 2 * size).mT @ op.Concat(*pivot_rows, axis=2))


def _determinant(g: Value, y: Value, x: Value) -> Value | None:
    if not x.size:
        return None
    matrices = x.reshape([math.prod(y.shape), *x.shape[-2:]]).astype(FLOAT64)
    return g.reshape([*y.shape, 1, 1]) * _cofactors(matrices).reshape(x.shape).astype(x.dtype)


define("Det", _determinant)
