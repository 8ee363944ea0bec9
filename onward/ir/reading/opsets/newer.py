"""What newer opsets than the IR's have added, where the standard gives no usable function body."""

import math

from onward.ir.builder import op
from onward.ir.ops.gradients import stop_gradient
from onward.ir.ops.indexing import along_axis, padded
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import FLOAT32
from onward.ir.value import Value


@importer("CumProd")
def _running_product(source: SourceNode) -> Value:
    """A parallel prefix product. It needs no division, so it and its gradient are right at zeros."""
    x = source.operand(0)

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

    return along_axis(source.operand(1), range(x.ndim), x.ndim, product)


@importer("Log1p")
def _log1p(source: SourceNode) -> Value:
    x = source.operand(0)
    rounded = 1 + x
    return op.Log(rounded) + _correction((x - (rounded - 1)) / rounded)


@importer("Expm1")
def _expm1(source: SourceNode) -> Value:
    x = source.operand(0)
    rounded = op.Exp(x)
    return (rounded - 1) + _correction(op.Where(abs(x) < 1, (x - op.Log(rounded)) * rounded, 0))


def _correction(lost: Value) -> Value:
    """The digits that rounding near 1 has lost. The gradient does not need it."""
    return stop_gradient(op.Where(op.IsNaN(lost), 0, lost))


@importer("Mod")
def _floored_remainder(source: SourceNode) -> Value | None:
    a, b = source.operand(0), source.operand(1)
    if source.attrs["fmod"] or not a.is_float:
        return None
    truncated = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(truncated) * b < 0, truncated + b, truncated)


@importer("DequantizeLinear")
def _dequantize(source: SourceNode) -> Value | None:
    attrs = dict(source.attrs)
    if not (dtype := attrs.pop("output_dtype", 0)):
        return None
    x, scale = source.required(2)
    return op.Cast(op.DequantizeLinear(x, scale.astype(FLOAT32), source.optional(2), **attrs), to=dtype)


@importer("HammingWindow")
def _hamming_window(source: SourceNode) -> list[Value] | None:
    """Opset 29 has other default coefficients."""
    return source.function_body() if source.opset >= 29 else None


@importer("Gemm")
def _gemm_of_any_rank(source: SourceNode) -> Value | None:
    a, b, bias = source.operand(0), source.operand(1), source.optional(2)
    if source.opset < 29 or a.ndim == 2:
        return None
    attrs = source.attrs
    a = a.mT if attrs["transA"] and a.ndim > 1 else a
    rows = op.Gemm(
        a.reshape([math.prod(a.shape[:-1]), a.shape[-1]]), b, alpha=attrs["alpha"], transB=attrs["transB"]
    )
    product = rows.reshape([*a.shape[:-1], rows.shape[1]])
    return product if bias is None or not attrs["beta"] else product + bias * attrs["beta"]
