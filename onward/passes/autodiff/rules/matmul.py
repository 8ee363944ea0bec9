"""MatMul and Gemm."""

from onward.ir import Value, op
from onward.passes.autodiff.registry import define
from onward.passes.layout import is_column_major


def _as_matrices(g: Value, a: Value, b: Value) -> tuple[Value, Value, Value]:
    """Gives the vectors of a MatMul the unit axis that the op implies."""
    if b.ndim == 1:
        g, b = g.unsqueeze(-1), b.unsqueeze(-1)
    if a.ndim == 1:
        g, a = g.unsqueeze(-2), a.unsqueeze(0)
    return g, a, b


def _matmul_left(g: Value, y: Value, a: Value, b: Value) -> Value:
    g, left, right = _as_matrices(g, a, b)
    return (g @ right.mT).sum_to(left.shape).reshape(a.shape)


def _matmul_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    g, left, right = _as_matrices(g, a, b)
    if right.ndim == 2:  # one matmul over all rows, instead of a batched matmul and a sum
        left, g = op.Flatten(left, axis=-1), op.Flatten(g, axis=-1)
    # A gradient with the memory layout of `b` needs no transpose before the optimizer.
    product = (g.mT @ left).mT if is_column_major(_before_scaling(b)) else left.mT @ g
    return product.sum_to(right.shape).reshape(b.shape)


def _before_scaling(x: Value) -> Value:
    scaled = x.made_by("Mul")
    return scaled.operands[0] if scaled and scaled.operands[1].size == 1 else x


def _gemm_left(
    g: Value, y: Value, a: Value, b: Value, *_: Value, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    if transA:
        return op.Gemm(b, g, alpha=alpha, transA=transB, transB=1)
    return op.Gemm(g, b, alpha=alpha, transB=1 - transB)


def _gemm_right(
    g: Value, y: Value, a: Value, b: Value, *_: Value, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    if transB:
        return op.Gemm(g, a, alpha=alpha, transA=1, transB=transA)
    return op.Gemm(a, g, alpha=alpha, transA=1 - transA)


define("MatMul", _matmul_left, _matmul_right)
define("Gemm", _gemm_left, _gemm_right, lambda g, y, a, b, c, beta, **_: g.sum_to(c.shape) * beta)
