"""LayerNorm and its gradient as their plain formulas, each of which fuses into one loop."""

from collections.abc import Sequence

from onward.ir import Node, Value, op
from onward.ir.ops.normalization import LAYER_NORM, LAYER_NORM_GRADIENT, statistics_dtype
from onward.ir.types import FLOAT32
from onward.passes.lowering import Lowerings

# A backend that fuses loops adds these to its own.
lowering = Lowerings()


@lowering(LAYER_NORM)
def _layer_norm(
    _: object, node: Node, rows: Value, scale: Value | None = None, bias: Value | None = None
) -> Sequence[Value] | None:
    if statistics_dtype(rows) != FLOAT32 or not rows.size:
        return None
    x = rows.astype(FLOAT32)
    mean = x.mean(1, keepdims=True)
    centered = x - mean
    inverse = op.Reciprocal(op.Sqrt((centered * centered).mean(1, keepdims=True) + node.attrs["epsilon"]))
    y = centered * inverse
    y = y if scale is None else y * scale.astype(FLOAT32)
    y = y if bias is None else y + bias.astype(FLOAT32)
    return y.astype(node.outputs[0].dtype), mean, inverse


@lowering(LAYER_NORM_GRADIENT)
def _layer_norm_gradient(
    _: object, node: Node, g: Value, x: Value, mean: Value, inverse: Value, scale: Value | None = None
) -> Sequence[Value] | None:
    if mean.dtype != FLOAT32 or not x.size:
        return None
    g, normalized = g.astype(FLOAT32), (x.astype(FLOAT32) - mean) * inverse
    scaled = g if scale is None else g * scale.astype(FLOAT32)
    along_ones, along_output = scaled.mean(1, keepdims=True), (scaled * normalized).mean(1, keepdims=True)
    d_x = (scaled - (along_ones + normalized * along_output)) * inverse
    results = zip((d_x, (g * normalized).sum(0), g.sum(0)), node.outputs, strict=True)
    return [result.astype(output.dtype) for result, output in results]
