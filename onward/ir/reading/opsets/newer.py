"""What newer opsets than the IR's have added, where the standard gives no usable function body."""

import math

from onward.ir.builder import op
from onward.ir.ops.formulas import expm1, log1p, remainder
from onward.ir.ops.indexing import along_axis, padded
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.value import Value


@importer("CumProd")
def _running_product(source: SourceNode, x: Value, along: Value) -> Value:
    """A parallel prefix product. It needs no division, so it and its gradient are right at zeros."""

    def shifted(value: Value, axis: int, by: int) -> Value:
        size = x.shape[axis]
        if source.attrs["reverse"]:
            return padded(value, {axis: (0, by)}, 1).slice(axis, by, by + size)
        return padded(value, {axis: (by, 0)}, 1).slice(axis, 0, size)

    def product(axis: int) -> Value:
        total = shifted(x, axis, source.attrs["exclusive"])
        for doubling in range(max(x.shape[axis] - 1, 0).bit_length()):
            total = total * shifted(total, axis, 1 << doubling)
        return total

    return along_axis(along, range(x.ndim), x.ndim, product)


@importer("Log1p", "Expm1")
def _near_zero(source: SourceNode, x: Value) -> Value:
    return log1p(x) if source.op == "Log1p" else expm1(x)


@importer("Mod")
def _floored_remainder(source: SourceNode, a: Value, b: Value) -> Value | None:
    return remainder(a, b) if a.is_float and not source.attrs["fmod"] else None


@importer("HammingWindow")
def _hamming_window(source: SourceNode) -> list[Value] | None:
    """Opset 29 has other default coefficients."""
    return source.function_body() if source.opset >= 29 else None


@importer("Gemm")
def _gemm_of_any_rank(source: SourceNode, a: Value, b: Value, bias: Value | None = None) -> Value | None:
    if a.ndim == 1 and source.opset < 29:  # ONNX Runtime takes a vector for one row
        return source.emit([a.unsqueeze(0), b, bias], {**source.attrs, "transA": 0})[0]
    if source.opset < 29 or a.ndim == 2:
        return None
    attrs = source.attrs
    a = a.mT if attrs["transA"] and a.ndim > 1 else a
    rows = op.Gemm(
        a.reshape([math.prod(a.shape[:-1]), a.shape[-1]]), b, alpha=attrs["alpha"], transB=attrs["transB"]
    )
    product = rows.reshape([*a.shape[:-1], rows.shape[1]])
    return product if bias is None or not attrs["beta"] else product + bias * attrs["beta"]
