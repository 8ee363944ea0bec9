"""Folds the transposes, constant factors and additions around a matmul into it."""

from collections.abc import Callable, Sequence
from functools import partial

from onward.ir import Graph, Node, Value, emit, op, scalar_of
from onward.ir.types import FLOAT32, DType, TensorType
from onward.passes.layout import moves_data, split_transpose
from onward.passes.patterns import AnyOf, Op, Scalar

_FUSED = "com.microsoft.FusedMatMul"
_TIMES_SCALAR = Op("Mul", "x", Scalar("factor", lambda factor: factor != 0))
_SCALED = AnyOf(_TIMES_SCALAR, Op("Reshape", _TIMES_SCALAR, "_"))


def fuse_gemms(graph: Graph, has_fused_matmul: Callable[[DType], bool], *, fuses_loops: bool) -> Graph:
    """Afterwards, 2-D matmuls are Gemm nodes, and transposes that move no data are reshapes."""

    def fuse(node: Node, inputs: list[Value | None]) -> Value | Sequence[Value] | None:
        operands = [x for x in inputs if x is not None]
        if node.op == "Transpose":
            x, permutation = node.operands[0], split_transpose(node.outputs[0])[1]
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
                foldable = graph.uses(old) == 1 and new.type == node.outputs[0].type
                # A fused loop adds a full-size tensor for free, while a matmul needs an extra pass for it.
                foldable &= not (fuses_loops and other.size == new.size)
                if foldable and new.node is not None and (fused := absorb(new.node, other)) is not None:
                    return fused
        return None

    return graph.rewrite(fuse).map_bodies(
        partial(fuse_gemms, has_fused_matmul=has_fused_matmul, fuses_loops=fuses_loops)
    )


def _untransposed(x: Value) -> tuple[Value, int]:
    """`x` without a transpose that swaps its last two axes, and whether it had one."""
    base, layout = split_transpose(x)
    if x.ndim > 1 and layout == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) and not x.static:
        return base, 1
    return x, 0


def is_moderate(factor: float) -> bool:
    """Whether a factor may be applied after a sum. With an extreme one, the sum could overflow."""
    return 2**-10 <= abs(factor) <= 2**10


def _unscaled(y: Value) -> tuple[Value, float]:
    """Splits `y` into a tensor and a constant factor."""
    if y.dtype == FLOAT32 and (found := _SCALED.match(y)):
        return found["x"].reshape(y.shape), found.scalar("factor")
    return y, 1.0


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
    (a, flip_a), (b, flip_b) = _untransposed(a), _untransposed(b)
    (a, scale_a), (b, scale_b) = _unscaled(a), _unscaled(b)
    alpha *= scale_a * scale_b
    return op.Gemm(a, b, c, alpha=alpha, beta=float(beta), transA=transA ^ flip_a, transB=transB ^ flip_b)


def _matmul(
    has_fused_matmul: Callable[[DType], bool], result: TensorType, a: Value, b: Value
) -> Value | None:
    if a.ndim == b.ndim == 2:
        return _gemm(a, b)
    (left, flip_a), (right, flip_b) = _untransposed(a), _untransposed(b)
    if b.ndim == 2 and a.ndim > 2 and not flip_a:
        return _gemm(a.reshape((a.size // a.shape[-1], a.shape[-1])), b).reshape(result.shape)
    if not has_fused_matmul(a.dtype) or min(a.ndim, b.ndim) < 2:
        return None
    return emit(_FUSED, [left, right], {"transA": flip_a, "transB": flip_b, "alpha": 1.0}, types=[result])[0]


def _scale(matmul: Node, other: Value) -> Value | None:
    factor = scalar_of(other)
    if matmul.op not in ("Gemm", _FUSED) or not factor or other.dtype != FLOAT32:
        return None
    attrs = {name: v * factor if name in ("alpha", "beta") else v for name, v in matmul.attrs.items()}
    return emit(matmul.op, matmul.inputs, attrs, types=[matmul.outputs[0].type])[0]


def _add(matmul: Node, other: Value) -> Value | None:
    if matmul.op != "Gemm" or len(matmul.inputs) > 2:
        return None
    other, beta = _unscaled(other)
    return op.Gemm(*matmul.inputs, other, **{**matmul.attrs, "beta": beta})
