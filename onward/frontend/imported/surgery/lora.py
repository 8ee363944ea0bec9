"""Low-rank adapters: a frozen weight plus the product of two thin, trained matrices."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike

from onward.frontend.imported.analysis.structure import made_by
from onward.frontend.imported.analysis.uses import Kind, Uses
from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.nn.init import uniform
from onward.frontend.state import Parameter
from onward.frontend.trace import current_trace
from onward.ir import Array, Shape, Value, constant, op
from onward.ir.reading import SourceNode
from onward.ir.reading.reader import translate

_ADAPTABLE = frozenset(
    """Attention Conv Einsum FusedConv FusedGemm FusedMatMul Gemm GRU LSTM MatMul RNN
    ConvInteger DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits
    QAttention QGemm QLinearConv QLinearMatMul""".split()  # noqa: SIM905
)


class LowRank:
    """Stands in for a weight. `a` is [rank, inputs] and `b` is [outputs, rank], as in the LoRA paper."""

    def __init__(self, base: Parameter, rank: int, scale: float, *, outputs_first: bool) -> None:
        self.base, self.scale, self.outputs_first = base, scale, outputs_first
        outputs = base.shape[0 if outputs_first else -1]
        inputs = math.prod(base.shape) // outputs
        self.a = uniform((rank, inputs), inputs)
        self.b = Parameter(np.zeros((outputs, rank), np.float32))
        base.frozen = True

    @property
    def value(self) -> Value:
        if current_trace().exporting:
            return constant(self.numpy())
        change = (self.b.value * self.scale) @ self.a.value
        return self.base.value + (change if self.outputs_first else change.mT).reshape(self.shape)

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def frozen(self) -> bool:
        return self.a.frozen and self.b.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.a.frozen = self.b.frozen = frozen

    def numpy(self) -> Array:
        a, b = self.a.numpy(), self.b.numpy() * np.float32(self.scale)
        merged: Array = (b @ a if self.outputs_first else a.T @ b.T).reshape(self.shape)
        merged += self.base.elements()
        return merged

    def assign(self, new: ArrayLike) -> None:
        self.base.assign(new)
        self.b.assign(np.zeros(self.b.shape, np.float32))


def adapt(weights: Sequence[Weight], uses: Uses, rank: int, scale: float) -> list[Weight]:
    """Gives adapters to the weights of linear, convolution and recurrent layers. Returns all that now train.

    A matrix that is no larger than its adapters would be, such as a small classifier's, trains in full.
    """
    adapted, thin = [], []
    for weight in weights:
        use = uses.of(weight.values[0]) if weight.values else None
        if not isinstance(weight.holder, Parameter) or use is None or use.node is None:
            continue
        shape, layer = weight.holder.shape, use.node
        if use.kind == Kind.LAYER and layer.op_type in _ADAPTABLE and len(shape) >= 2:
            outputs_first = _holds_outputs_first(layer, use.position)
            outputs = shape[0 if outputs_first else -1]
            if rank < min(outputs, math.prod(shape) // outputs):
                weight.holder = LowRank(weight.holder, rank, scale, outputs_first=outputs_first)
                adapted.append(weight)
            elif layer.op_type in ("Gemm", "MatMul") and use.position < 2:
                thin.append(weight)
    return adapted and adapted + thin


def _holds_outputs_first(layer: onnx_ir.Node, position: int) -> bool:
    if "Conv" in layer.op_type or layer.op_type == "MatMulNBits":
        return True
    transposed = made_by(layer.inputs[position], "Transpose") is not None
    return transposed != bool(layer.attributes.get_int("transB", 0))


def branched(source: SourceNode, adapter: LowRank) -> Value:
    """A packed matmul with its adapters beside it. Merged, they would be lost in the coarse rounding."""
    frozen, x = translate(source)[0], source.operand(0)
    a, b = adapter.a.value.astype(x.dtype), (adapter.b.value * adapter.scale).astype(x.dtype)
    return frozen + (x @ a.mT) @ b.mT


def factored(source: SourceNode, adapted: Mapping[Value, LowRank]) -> Value | None:
    """Applies the two factors one after the other, so that the full weight's gradient is never built."""
    if source.op not in ("Conv", "Gemm", "MatMul"):
        return None
    x, w = source.operand(0), source.operand(1)
    swap = w.made_by("Transpose") if w.ndim == 2 else None
    swapped = swap is not None and swap.attrs.get("perm") != (0, 1)
    adapter = adapted.get(swap.operands[0] if swap else w)
    if adapter is None or x.ndim < 2:
        return None
    base, a, b = adapter.base.value, adapter.a.value, adapter.b.value * adapter.scale
    if source.op == "Conv":
        if source.attrs["group"] != 1 or not adapter.outputs_first:
            return None
        thin = source.emit([x, a.reshape((a.shape[0], *w.shape[1:]))], source.attrs)[0]
        change = op.Conv(thin, b.reshape((*b.shape, *[1] * (w.ndim - 2))))
        return source.emit([x, base, *source.inputs[2:]], source.attrs)[0] + change
    if w.ndim != 2 or source.attrs.get("transA"):
        return None
    reads_transposed = swapped != bool(source.attrs.get("transB"))
    change = (x @ a.mT) @ b.mT if reads_transposed == adapter.outputs_first else (x @ b) @ a
    frozen = source.emit([x, base.mT if swapped else base, *source.inputs[2:]], source.attrs)[0]
    return frozen + change * float(source.attrs.get("alpha", 1))
