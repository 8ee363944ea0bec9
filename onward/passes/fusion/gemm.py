"""Lets matrix products do the transposing, scaling and adding around them."""

from collections.abc import Callable, Sequence
from functools import partial

from onward.ir import Graph, Node, Value, emit, op, scalar_of
from onward.ir.types import FLOAT32, DType, TensorType
from onward.passes.layout import moves_data, peel

_FUSED = "com.microsoft.FusedMatMul"


def fuse_gemms(graph: Graph, has_fused_matmul: Callable[[DType], bool], *, fuses_loops: bool) -> Graph:
    """After: two-dimensional products are Gemm, and transposes that move no data are reshapes."""

    def fuse(node: Node, inputs: list[Value | None]) -> Value | Sequence[Value] | None:
        operands = [x for x in inputs if x is not None]
        if node.op == "Transpose":
            x, permutation = node.operands[0], peel(node.outputs[0])[1]
            return None if moves_data(x.shape, permutation) else operands[0].reshape(node.outputs[0].shape)
        if not node.outputs[0].is_float or not all(x.size for x in operands):
            return None
        if node.op == "MatMul":
            return _matmul(has_fused_matmul, node.outputs[0].type, *operands)
        if node.op == "Gemm":
            return _gemm(*operands, **node.attrs)
        if node.op in ("Add", "Mul"):
            absorb = _add if node.op == "Add" else _scale
            for old, new, other in zip(node.operands, operands, reversed(operands), strict=True):
                alone = graph.uses(old) == 1 and new.type == node.outputs[0].type
                # A native loop adds a whole tensor on its way, where a product would make a pass for it.
                alone &= not (fuses_loops and other.size == new.size)
                if alone and new.node is not None and (fused := absorb(new.node, other)) is not None:
                    return fused
        return None

    return graph.rewrite(fuse).map_bodies(
        partial(fuse_gemms, has_fused_matmul=has_fused_matmul, fuses_loops=fuses_loops)
    )


def _operand(x: Value) -> tuple[Value, int]:
    """`x` without a transpose that swaps its last two axes, and whether it had one."""
    base, layout = peel(x)
    if x.ndim > 1 and layout == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) and not x.static:
        return base, 1
    return x, 0


def _unscaled(x: Value) -> tuple[Value, float]:
    """`x` without a constant factor, and that factor."""
    viewed = x.made_by("Reshape")
    scaled = (viewed.operands[0] if viewed else x).made_by("Mul")
    if scaled and x.dtype == FLOAT32:
        for inner, other in (scaled.operands, scaled.operands[::-1]):
            if inner.size == x.size and (factor := scalar_of(other)):
                return inner.reshape(x.shape), factor
    return x, 1.0


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    beta: float = 1,
) -> Value:
    (a, flip_a), (b, flip_b) = _operand(a), _operand(b)
    (a, scale_a), (b, scale_b) = _unscaled(a), _unscaled(b)
    alpha *= scale_a * scale_b
    return op.Gemm(a, b, c, alpha=alpha, beta=float(beta), transA=transA ^ flip_a, transB=transB ^ flip_b)


def _matmul(
    has_fused_matmul: Callable[[DType], bool], result: TensorType, a: Value, b: Value
) -> Value | None:
    if a.ndim == b.ndim == 2:
        return _gemm(a, b)
    (left, flip_a), (right, flip_b) = _operand(a), _operand(b)
    if b.ndim == 2 and a.ndim > 2 and not flip_a:
        return _gemm(a.reshape((a.size // a.shape[-1], a.shape[-1])), b).reshape(result.shape)
    if not has_fused_matmul(a.dtype) or min(a.ndim, b.ndim) < 2:
        return None
    return emit(_FUSED, [left, right], {"transA": flip_a, "transB": flip_b, "alpha": 1.0}, types=[result])[0]


def _scale(product: Node, other: Value) -> Value | None:
    factor = scalar_of(other)
    if product.op not in ("Gemm", _FUSED) or not factor or other.dtype != FLOAT32:
        return None
    attrs = {name: v * factor if name in ("alpha", "beta") else v for name, v in product.attrs.items()}
    return emit(product.op, product.inputs, attrs, types=[product.outputs[0].type])[0]


def _add(product: Node, other: Value) -> Value | None:
    if product.op != "Gemm" or len(product.inputs) > 2:
        return None
    other, beta = _unscaled(other)
    return op.Gemm(*product.inputs, other, **{**product.attrs, "beta": beta})
