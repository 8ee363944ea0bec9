"""ONNX Runtime's fused contrib ops, expanded into standard ones again."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.errors import UnsupportedError
from onward.ir.builder import emit, op
from onward.ir.reading.opsets.normalization import rms_norm
from onward.ir.reading.opsets.older import RETIRED_ACTIVATIONS
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.schema import ELEMENTWISE
from onward.ir.types import INT32, TensorType
from onward.ir.value import Value, constant, full

_BERT_EPSILON = 1e-12


def _plus(x: Value, *terms: Value | None) -> Value:
    for term in terms:
        x = x if term is None else x + term
    return x


def _activate(x: Value, name: str | None, attrs: Mapping[str, Any]) -> Value:
    if name in RETIRED_ACTIVATIONS:
        return RETIRED_ACTIVATIONS[name](x, attrs)
    if name and name not in ELEMENTWISE:
        raise UnsupportedError(
            f"the fused activation {name} is unknown; use the model from before the fusion"
        )
    return op[name](x, **attrs) if name else x


def _without_activation(source: SourceNode) -> dict[str, Any]:
    return {name: value for name, value in source.attrs.items() if not name.startswith("activation")}


@importer("com.microsoft.FusedConv")
def _fused_conv(source: SourceNode, x: Value, w: Value, bias: Value | None = None) -> Value:
    y = _plus(op.Conv(x, w, bias, **_without_activation(source)), source.optional(3))
    name, parameters = source.attrs.get("activation"), source.attrs.get("activation_params", ())
    if name == "Clip":
        return op.Clip(y, *parameters)
    return _activate(
        y, name, {} if name == "HardSwish" else dict(zip(("alpha", "beta"), parameters, strict=False))
    )


@importer("com.microsoft.NhwcConv")
def _channels_last_conv(source: SourceNode, x: Value, w: Value, bias: Value | None = None) -> Value:
    return op.Conv(x.moveaxis(-1, 1), w.moveaxis(-1, 1), bias, **source.attrs).moveaxis(1, -1)


@importer("com.microsoft.FusedGemm")
def _fused_gemm(source: SourceNode) -> Value:
    prefix = "activation_"
    attrs = {name.removeprefix(prefix): v for name, v in source.attrs.items() if name.startswith(prefix)}
    product = op.Gemm(*source.inputs, **_without_activation(source))
    return _activate(product, source.attrs.get("activation"), attrs)


@importer("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(source: SourceNode, a: Value, b: Value) -> Value:
    def oriented(x: Value, name: str) -> Value:
        x = x.moveaxis(0, -2) if source.attrs.get(f"transBatch{name}") else x
        return x.mT if source.attrs.get(f"trans{name}") and x.ndim > 1 else x

    alpha: float = source.attrs.get("alpha", 1)
    return (oriented(a, "A") * alpha) @ oriented(b, "B")


@importer("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(source: SourceNode, x: Value) -> Value:
    return op.Gelu(_plus(x, *source.inputs[1:]), approximate="tanh" if "Fast" in source.op else "none")


@importer("com.microsoft.GemmFastGelu")
def _gemm_gelu(source: SourceNode, x: Value, w: Value) -> Value:
    return op.Gelu(_plus(x @ w, *source.inputs[2:]), approximate="tanh")


@importer("com.microsoft.QuickGelu")
def _quick_gelu(source: SourceNode, x: Value) -> Value:
    return x * op.Sigmoid(x * source.attrs.get("alpha", 1.702))


@importer("com.microsoft.BiasSplitGelu")
def _split_gelu(source: SourceNode, x: Value, bias: Value) -> Value:
    linear, gate = emit("Split", [x + bias], {"axis": -1, "num_outputs": 2}, outputs=2)
    return linear * op.Gelu(gate)


@importer("com.microsoft.BiasAdd")
def _bias_add(source: SourceNode, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@importer("com.microsoft.BiasSoftmax")
def _bias_softmax(source: SourceNode, x: Value, bias: Value) -> Value:
    """The rows of the bias repeat each in turn under `is_inner_broadcast`, and otherwise as a whole."""
    width = math.prod(x.shape[source.attrs.get("axis", 1) :])
    rows = bias.size // width
    if source.attrs["is_inner_broadcast"]:
        scores = x.reshape((rows, -1, width)) + bias.reshape((rows, 1, width))
    else:
        scores = x.reshape((-1, rows, width)) + bias.reshape((rows, width))
    return op.Softmax(scores, axis=-1).reshape(x.shape)


@importer("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(source: SourceNode, x: Value, skip: Value, scale: Value) -> list[Value]:
    shift, bias = source.optionals(5)[3:]
    total, epsilon = _plus(x, bias, skip), source.attrs.get("epsilon", _BERT_EPSILON)
    # The statistics come from a second node, which is dead code unless the file reads them.
    _, mean, inverse = emit("LayerNormalization", [total, scale], {"epsilon": epsilon}, outputs=3)
    return [op.LayerNormalization(total, scale, shift, epsilon=epsilon), mean, inverse, total]


@importer("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_norm(source: SourceNode, x: Value, skip: Value, scale: Value) -> list[Value]:
    total = _plus(x, *source.inputs[3:], skip)
    y, inverse = rms_norm(total, scale, -1, source.attrs.get("epsilon", _BERT_EPSILON))
    return [y, full(inverse.type, 0), inverse, total]


@importer("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(source: SourceNode, ids: Value) -> list[Value]:
    segments, words, places, kinds, scale, shift, mask, positions = source.optionals(9)[1:]
    positions = constant(np.arange(ids.shape[1])) if positions is None else positions
    by_segment = None if segments is None else op.Gather(kinds, segments)
    total = _plus(op.Gather(words, ids), op.Gather(places, positions), by_segment)
    y = op.LayerNormalization(total, scale, shift, epsilon=source.attrs.get("epsilon", _BERT_EPSILON))
    lengths = (
        full(TensorType(INT32, ids.shape[:1]), 0) if mask is None else mask.equal(1).astype(INT32).sum(1)
    )
    return [y, lengths, total]


@importer("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def _group_norm(source: SourceNode, x: Value, scale: Value, shift: Value) -> list[Value]:
    attrs = source.attrs
    skip, bias = source.optionals(5)[3:]
    channel_axis = -1 if attrs.get("channels_last", 1) else 1
    if skip is not None:
        skip = skip.unsqueeze(2, 3) if skip.ndim == 2 else skip.moveaxis(channel_axis, 1)
    total = _plus(x.moveaxis(channel_axis, 1), skip, None if bias is None else bias.unsqueeze(1, 2))
    scale, shift = scale.astype(x.dtype), shift.astype(x.dtype)
    y = op.GroupNormalization(total, scale, shift, num_groups=attrs["groups"], epsilon=attrs.get("epsilon"))
    y = y * op.Sigmoid(y) if attrs["activation"] else y
    return [y.moveaxis(1, channel_axis), total.moveaxis(1, channel_axis)]
