"""Mixed precision, driven by three lists of ops.

The pass runs on the forward and backward pass together, before the optimizer joins them. The graph's inputs
and outputs stay float32, so the weights do.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onward.ir import DType, Graph, Node, TensorType, Value, array_of, emit, replay
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT
from onward.ir.ops.kernel import KERNEL
from onward.ir.ops.normalization import BATCH_NORM, BATCH_NORM_GRADIENT, LAYER_NORM, LAYER_NORM_GRADIENT
from onward.ir.ops.recurrent import BACKWARD, FORWARD
from onward.ir.schema import BARRIER, ELEMENTWISE, REDUCTIONS, RESHAPES
from onward.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_CONVOLUTIONS = _ops("Conv ConvTranspose onward.ConvInputGradient onward.ConvWeightGradient")
_BATCH_NORMS = frozenset({BATCH_NORM, BATCH_NORM_GRADIENT})
# The inputs and the number of outputs that are low. The mask and the statistics need float32's range.
_ATTENTION_MATRICES = {ATTENTION: ((0, 1, 2), 1), ATTENTION_GRADIENT: ((0, 1, 3, 4, 5), 3)}
MOVES = RESHAPES | _ops("Concat Expand Gather GatherElements Identity Slice Split Transpose")
_NORMAL_RANGE = {FLOAT16: (2.0**-14, 65504.0), BFLOAT16: (2.0**-126, 2.0**127)}

# Matmuls and convolutions are fast in low precision, and the hardware accumulates them in float32.
LOW_PRECISION_OPS = _CONVOLUTIONS | _ops("Gemm MatMul")
# Long sums, and functions that need range or precision. An op on no list stays in float32 as well.
FLOAT32_OPS = (
    REDUCTIONS
    | {LAYER_NORM, LAYER_NORM_GRADIENT}
    | _ops("AveragePool CumSum Div Exp Log LogSoftmax Mod Pow Reciprocal Softmax Softplus Sqrt")
    | _ops("Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Floor Round Sin Sinh Tan")
)
# These are exact or harmless in either precision, so they follow their operands, which saves casts.
FOLLOWING_OPS = (
    (ELEMENTWISE - FLOAT32_OPS)
    | MOVES
    | _BATCH_NORMS
    | _ops("MaxPool Pad Tile onward.MaxPoolGradient onward.StopGradient onward.ScaleGradient")
)
# Generated kernels take the sums of these in float32, whatever they read and write.
_FOLLOWING_IN_LOOPS = FOLLOWING_OPS | _ops("AveragePool onward.AveragePoolGradient BatchNormalization")


def mix_precision(graph: Graph, low: DType, bfloat16_kernels: Container[str]) -> Graph:
    """Expects a float32 forward and backward pass that is not yet lowered. Its interface does not change."""
    mixed = _Mixer(low, FOLLOWING_OPS, bfloat16_kernels).mix(graph)
    return mixed.map_bodies(lambda body: mix_precision(body, low, bfloat16_kernels))


def mix_for_loops(graph: Graph, low: DType) -> Graph:
    """`mix_precision` for fused loops, which read and write any dtype and compute in float32 registers.

    A float32 value that is cheap to compute from a low one is then never stored. What remains is the
    residual stream between LayerNorms and its gradient, so these are rounded.
    """
    stream = _residual_stream(graph)

    def round_stream(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        is_gradient = node.op == LAYER_NORM_GRADIENT and _unreshaped(node.operands[1]) in stream
        if node.outputs[0] not in stream and not is_gradient:
            return None
        y, *others = replay(node, inputs)
        return [y.astype(low).astype(FLOAT32), *others]

    mixed = _Mixer(low, _FOLLOWING_IN_LOOPS, _FOLLOWING_IN_LOOPS).mix(graph.rewrite(round_stream))
    return mixed.map_bodies(partial(mix_for_loops, low=low))


def _residual_stream(graph: Graph) -> set[Value]:
    """The sums that a LayerNorm reads, and of which a term has been through a matmul or convolution."""
    rounded: set[Value] = set()
    for node in graph.nodes:
        passes_on = node.op in ELEMENTWISE or node.op in MOVES
        if (
            node.op in LOW_PRECISION_OPS
            or node.op == ATTENTION
            or (passes_on and not rounded.isdisjoint(node.operands))
        ):
            rounded.update(node.outputs)
    read = {_unreshaped(node.operands[0]) for node in graph.nodes if node.op == LAYER_NORM}
    return {x for x in read & rounded if x.made_by("Add") and x.dtype == FLOAT32}


def _unreshaped(x: Value) -> Value:
    while reshape := x.made_by(*RESHAPES):
        x = reshape.operands[0]
    return x


def round_operands(graph: Graph, low: DType) -> Graph:
    """For a backend without 16-bit kernels: matmuls see rounded operands, and work in float32."""
    return graph.rewrite(partial(_round_operands, low)).map_bodies(partial(round_operands, low=low))


def _round_operands(low: DType, node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
    if node.outputs[0].dtype != FLOAT32:
        return None
    types = [y.type for y in node.outputs]
    if node.op in (FORWARD, BACKWARD) and low == BFLOAT16:  # their lowerings emit the matmuls
        return emit(
            node.op, inputs, {**node.attrs, "cell": replace(node.attrs["cell"], rounds=True)}, types=types
        )
    if node.op not in LOW_PRECISION_OPS:
        return None
    factors = [_rounded(x, low) for x in inputs[:2] if x is not None]
    return emit(node.op, [*factors, *inputs[2:]], node.attrs, types=types)


def _rounded(x: Value, low: DType) -> Value:
    """Rounds `x` before any transposes and reshapes, so that all matmuls that read it share one copy."""
    if node := x.made_by("Transpose", *RESHAPES):
        moved = [_rounded(node.operands[0], low), *node.inputs[1:]]
        return emit(node.op, moved, node.attrs, types=[x.type])[0]
    return x.astype(low).astype(FLOAT32)


class _Mixer:
    """Casts every result back to float32. The next op looks through that cast, which is then dead code."""

    def __init__(self, low: DType, following: Container[str], bfloat16_kernels: Container[str]) -> None:
        self.low, self.following, self.bfloat16_kernels = low, following, bfloat16_kernels
        # A BatchNorm without a ReLU keeps its result in float32 if a reader would cast it back anyway.
        self.unrounded: set[Node] = set()
        self.results: dict[Node, Value] = {}

    def mix(self, graph: Graph) -> Graph:
        while True:
            self.results = {}
            mixed = graph.rewrite(self)
            cast_back = {n for n, y in self.results.items() if any(r.op == "Cast" for r in mixed.readers[y])}
            if not cast_back:
                return mixed
            self.unrounded |= cast_back

    def __call__(self, node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        operands = [x for x in inputs if x is not None and x.dtype == FLOAT32]
        if not operands or node.outputs[0].static:
            return None
        if node.op == "Cast":
            return [_narrowest(operands[0]).astype(node.outputs[0].dtype)]
        if node.op in _ATTENTION_MATRICES and node.outputs[0].dtype == FLOAT32:
            return self._attention(node, inputs)
        if node.op in LOW_PRECISION_OPS:
            return _computed_in(self.low, [FLOAT32], node, inputs)
        if node.op not in self.following or not any(map(self._is_low, operands)):
            return None
        if node.op in _BATCH_NORMS or node.op == "BatchNormalization":
            return self._batch_norm(node, [_narrowest(x) for x in inputs if x is not None])
        return _computed_in(self.low, [FLOAT32], node, inputs) if self._follows(node, operands) else None

    def _is_low(self, x: Value) -> bool:
        return _narrowest(x).dtype == self.low

    def _follows(self, node: Node, operands: list[Value]) -> bool:
        if self.low == BFLOAT16 and node.op not in self.bfloat16_kernels and node.op != "onward.StopGradient":
            return False
        if node.op == "Mul" and operands[0] is operands[1]:  # a square is a Pow
            return False
        return all(self._is_low(x) or self._may_be_rounded(x, node) for x in operands)

    def _may_be_rounded(self, x: Value, node: Node) -> bool:
        """Whether `x` is a mask, a constant or a bias that need not keep the op in float32.

        Only arithmetic may round them: the gradient of Max and its like finds the winner by comparison.
        """
        rounds = node.op in ("Add", "Sub", "Mul")
        if x.static:
            sizes, (least, most) = np.abs(array_of(x)), _NORMAL_RANGE[self.low]
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            in_range = ((sizes >= least) & (sizes <= most)).all()
            return bool(in_range and (rounds or (sizes.astype(self.low).astype(FLOAT32) == sizes).all()))
        x = _unreshaped(x)
        is_bias = x.node is None and x.ndim == 1 and 1 < x.size < node.outputs[0].size
        return _narrowest(x).dtype == BOOL or (rounds and is_bias)

    def _attention(self, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        read, written = _ATTENTION_MATRICES[node.op]
        operands = [
            _narrowest(x).astype(self.low) if x is not None and i in read else x for i, x in enumerate(inputs)
        ]
        types = [
            TensorType(self.low if i < written else y.dtype, y.shape) for i, y in enumerate(node.outputs)
        ]
        outputs = emit(node.op, operands, node.attrs, types=types)
        return [result.astype(y.dtype) for result, y in zip(outputs, node.outputs, strict=True)]

    def _batch_norm(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        """Takes activations in whatever dtype they have. Its vectors and inner sums are always float32."""
        operands = [x if x.ndim > 1 and x.is_float else x.astype(FLOAT32) for x in operands]
        types = [y.type for y in node.outputs]
        if node not in self.unrounded:
            types[0] = TensorType(self.low, types[0].shape)
        if node.op == BATCH_NORM_GRADIENT:
            types[-1] = operands[0].type  # the residual's gradient is the incoming one, masked
        outputs = emit(node.op, operands, node.attrs, types=types)
        if node.op in _BATCH_NORMS and node not in self.unrounded and not node.attrs.get("relu"):
            self.results[node] = outputs[0]
        return [y.astype(FLOAT32) for y in outputs]


def _narrowest(x: Value) -> Value:
    """The source of `x` if that is a lossless cast, else `x`."""
    if cast := x.made_by("Cast"):
        (source,) = cast.operands
        if source.dtype == BOOL or (source.dtype in (BFLOAT16, FLOAT16) and x.dtype == FLOAT32):
            return source
    return x


def _computed_in(new: DType, old: Container[DType], node: Node, inputs: list[Value | None]) -> list[Value]:
    """Computes the node in `new` wherever it has one of the `old` dtypes, and casts the results back."""
    operands = [_narrowest(x).astype(new) if x is not None and x.dtype in old else x for x in inputs]
    types = [TensorType(new, y.shape) if y.dtype in old else y.type for y in node.outputs]
    outputs = emit(node.op, operands, node.attrs, types=types)
    return [result.astype(y.dtype) for result, y in zip(outputs, node.outputs, strict=True)]


def widen(graph: Graph, dtypes: Container[DType], is_needed: Callable[[Node], bool]) -> Graph:
    """Computes in float32 the nodes that read one of `dtypes` and for which that is needed. Skips bodies."""

    def is_widened(node: Node) -> bool:
        return (
            any(x.dtype in dtypes for x in node.operands) and "captured" not in node.attrs and is_needed(node)
        )

    def rule(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        return _computed_in(FLOAT32, dtypes, node, inputs) if is_widened(node) else None

    return graph.rewrite(rule) if any(map(is_widened, graph.nodes)) else graph


def widen_without_kernel(graph: Graph, bfloat16_kernels: Container[str]) -> Graph:
    """Expects standard ops, and computes those that have no bfloat16 kernel in float32."""
    graph = widen(
        graph, [BFLOAT16], lambda node: node.op not in bfloat16_kernels and node.op not in (BARRIER, KERNEL)
    )
    return graph.map_bodies(partial(widen_without_kernel, bfloat16_kernels=bfloat16_kernels))
