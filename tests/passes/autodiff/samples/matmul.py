import torch

from tests.passes.autodiff.sample import Sample, cross


def gemm(bias, **attrs):
    a, b = (4, 3) if attrs["transA"] else (3, 4), (5, 4) if attrs["transB"] else (4, 5)

    def reference(a, b, c=0):
        return (
            attrs["alpha"] * (a.T if attrs["transA"] else a) @ (b.T if attrs["transB"] else b)
            + attrs["beta"] * c
        )

    return Sample("Gemm", [a, b, bias], reference, attrs)


def by_columns(a, b, factor):
    """The right operand is stored transposed."""

    def product(a, b):
        return a @ (b.mT * factor)

    return Sample("MatMul", [a, (*b[:-2], b[-1], b[-2])], product, {"by columns": factor}, build=product)


MATMUL_SHAPES = [
    [(3, 4), (4, 5)],
    [(4,), (4,)],
    [(4,), (2, 4, 5)],
    [(2, 3, 4), (4,)],
    [(2, 3, 4), (4, 5)],
    [(3, 4), (2, 4, 5)],
    [(2, 3, 4), (2, 4, 5)],
    [(2, 1, 3, 4), (3, 4, 5)],
]
SAMPLES = [
    *(Sample("MatMul", shapes, torch.matmul) for shapes in MATMUL_SHAPES),
    *(by_columns(a, b, factor) for a, b in MATMUL_SHAPES if len(b) > 1 for factor in (1, 0.5)),
    *(
        gemm(**case)
        for case in cross(
            bias=[None, (), (5,), (3, 1), (3, 5)], transA=[0, 1], transB=[0, 1], alpha=[0.5], beta=[2.0]
        )
    ),
]
