"""The ops that ONNX Runtime's quantiser writes, each as a float op between Q and DQ."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onward.ir.builder import op
from onward.ir.ops.codes import dequantized, is_computed, spread
from onward.ir.ops.gradients import stop_gradient
from onward.ir.reading.reader import Imported, SourceNode, importer, translate
from onward.ir.types import FLOAT32
from onward.ir.value import Value

_MS = "com.microsoft."


@importer("DequantizeLinear", f"{_MS}DequantizeLinear")
def _dequantize(source: SourceNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    axis, block = source.attrs.get("axis", 1), source.attrs.get("block_size", 0)
    dtype = source.attrs.get("output_dtype")
    scale = scale.astype(FLOAT32) if dtype else scale
    if is_computed(x):
        y = dequantized(x, scale, zero, axis, block)
    else:
        y = op.DequantizeLinear(x, scale, zero, axis=axis, block_size=block)
        if (node := x.made_by("QuantizeLinear")) and not x.static:  # to a float of 8 bits
            original = node.operands[0].astype(y.dtype)
            y = stop_gradient(y) + (original - stop_gradient(original))
    return op.Cast(y, to=dtype) if dtype else y


@importer(f"{_MS}QuantizeLinear")
def _quantize(source: SourceNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    return op.QuantizeLinear(x, scale, zero, axis=source.attrs.get("axis", 1))


def _real(source: SourceNode, position: int, axis: int = 1) -> Value:
    """The input at `position`, which its scale and its zero point follow."""
    return dequantized(
        source.operand(position), source.operand(position + 1), source.optional(position + 2), axis
    )


def _quantized(y: Value, source: SourceNode, position: int, like: int = 0) -> Value:
    zero = source.optional(position + 1)
    zero = np.zeros((), source.operand(like).dtype) if zero is None else zero.reshape(())  # type: ignore[assignment]
    return op.QuantizeLinear(y, source.operand(position).reshape(()), zero)


def _as(name: str, source: SourceNode, inputs: Sequence[Value | None]) -> Imported:
    """Reads the node as the float op of this name."""
    return translate(replace(source, op=name, inputs=list(inputs)))


@importer("QLinearConv")
def _conv(source: SourceNode) -> Value:
    bias, scale = source.optional(8), source.operand(1) * source.operand(4)
    bias = None if bias is None else dequantized(bias, scale, axis=0)
    return _quantized(op.Conv(_real(source, 0), _real(source, 3, 0), bias, **source.attrs), source, 6)


@importer("QLinearMatMul")
def _matmul(source: SourceNode) -> Value:
    return _quantized(_real(source, 0, -2) @ _real(source, 3, -1), source, 6)


@importer(f"{_MS}QGemm")
def _gemm(source: SourceNode) -> Value:
    attrs, bias = source.attrs, source.optional(6)
    a, b = _real(source, 0), _real(source, 3, 0 if attrs.get("transB") else 1)
    y = (a.mT if attrs.get("transA") else a) @ (b.mT if attrs.get("transB") else b)
    y = y if bias is None else y + dequantized(bias, source.operand(1) * source.operand(4), axis=-1)
    y = y * attrs.get("alpha", 1.0)
    return y if source.optional(7) is None else _quantized(y, source, 7)


@importer(f"{_MS}QLinearAdd", f"{_MS}QLinearMul")
def _binary(source: SourceNode) -> Value:
    return _quantized(op[source.op.rpartition("QLinear")[2]](_real(source, 0), _real(source, 3)), source, 6)


@importer(f"{_MS}QLinearWhere")
def _where(source: SourceNode, condition: Value) -> Value:
    return _quantized(op.Where(condition, _real(source, 1), _real(source, 4)), source, 7, like=1)


@importer(f"{_MS}QLinearConcat")
def _concat(source: SourceNode) -> Value:
    parts = (_real(source, position) for position in range(2, len(source.inputs), 3))
    return _quantized(op.Concat(*parts, axis=source.attrs["axis"]), source, 0, like=2)


def _softmax(x: Value, axis: int = -1, opset: int = 13) -> Value:
    """Before opset 13 it takes all axes from `axis` on together."""
    if opset >= 13:
        return op.Softmax(x, axis=axis)
    return op.Softmax(op.Flatten(x, axis=axis), axis=1).reshape(x.shape)


_UNARY: dict[str, Callable[..., Value]] = {
    "Softmax": _softmax,
    **{n: op[n] for n in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")},
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, keepdims=keepdims),
}


@importer(*(f"{_MS}QLinear{name}" for name in _UNARY))
def _unary(source: SourceNode) -> Value:
    attrs, x, function = dict(source.attrs), _real(source, 0), _UNARY[source.op.rpartition("QLinear")[2]]
    if attrs.pop("channels_last", 0):
        return _quantized(function(x.moveaxis(-1, 1), **attrs).moveaxis(1, -1), source, 3)
    return _quantized(function(x, **attrs), source, 3)


@importer(f"{_MS}MatMulIntegerToFloat")
def _matmul_to_float(source: SourceNode, a: Value, b: Value, a_scale: Value, b_scale: Value) -> Value:
    a_zero, b_zero, bias = source.optionals(7)[4:]
    y = dequantized(a, a_scale, a_zero, -1) @ dequantized(b, b_scale, b_zero, -1)
    return y if bias is None else y + bias


@importer(f"{_MS}DynamicQuantizeMatMul")
def _dynamic_matmul(source: SourceNode, a: Value) -> Value:
    codes, scale, zero = source.emit([stop_gradient(a)], {}, "DynamicQuantizeLinear", 3)
    y, bias = dequantized(codes, scale, zero) @ _real(source, 1, -1), source.optional(4)
    return y if bias is None else y + bias


@importer(f"{_MS}QAttention")
def _attention(
    source: SourceNode, x: Value, w: Value, bias: Value, x_scale: Value, w_scale: Value
) -> Imported:
    mask, x_zero, w_zero, past = source.optionals(9)[5:]
    inputs = dequantized(x, x_scale, x_zero), dequantized(w, w_scale, w_zero), bias, mask, past
    return _as(f"{_MS}Attention", source, inputs)


@importer(f"{_MS}QEmbedLayerNormalization")
def _embedding(source: SourceNode) -> Imported:
    given = source.optionals(18)
    tables = [
        None if (table := given[n]) is None else dequantized(table, source.operand(n + 6), given[n + 11])
        for n in range(2, 7)
    ]
    return _as(f"{_MS}EmbedLayerNormalization", source, [*given[:2], *tables, given[7]])


@importer(f"{_MS}DynamicQuantizeLSTM")
def _lstm(source: SourceNode, x: Value) -> Imported:
    """Its inputs and states stay floats, where ONNX Runtime rounds them at each step."""

    def matrix(position: int, scale: int) -> Value:
        codes = source.operand(position)
        scales, zeros = (source.operand(n).reshape((codes.shape[0], 1, -1)) for n in (scale, scale + 1))
        return dequantized(codes, spread(scales, codes, 0), spread(zeros, codes, 0)).mT

    inputs = [x, matrix(1, 8), matrix(2, 10), *source.optionals(8)[3:]]
    return source.emit(inputs, source.attrs, "LSTM")
