"""What each stored tensor is used for, followed through the nodes that compute on weights alone."""

from enum import IntEnum
from typing import NamedTuple

import onnx_ir

from onward.frontend.imported.analysis.structure import data_inputs, downstream, live_nodes
from onward.ir.schema import RESHAPES
from onward.passes.autodiff.registry import FLAT

_ANY = range(1 << 30)
# The inputs at which an op takes the weights of a layer.
LAYER_INPUTS: dict[str, range | tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "NhwcConv"), (1, 2)),
    **dict.fromkeys(("Einsum", "FusedGemm", "FusedMatMul", "Gemm", "GemmFastGelu", "MatMul"), _ANY),
    **dict.fromkeys(("BatchNormalization", "GroupNorm", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), (1,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3, 4)),
    **dict.fromkeys(("BiasGelu", "BiasSplitGelu", "FastGelu", "PRelu"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    "Attention": (0, 1, 2),
    "DeformConv": (1, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "Gather": (0,),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1,)),
    "DynamicQuantizeLSTM": (1, 2, 3, 7),
    "DynamicQuantizeMatMul": (1, 4),
    "MatMulIntegerToFloat": (1, 6),
    "MatMulNBits": (1, 5),
    "QAttention": (1, 2),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (3,)),
    "MultiHeadAttention": (0, 1, 2, 3),
}
# Other inputs that may be learned, besides the first input of any op.
_OPERAND_INPUTS: dict[str, range | tuple[int, ...]] = {
    **dict.fromkeys(("Add", "BiasAdd", "Concat", "Div", "Max", "Mean", "Min", "Mul", "Sub", "Sum"), _ANY),
    **dict.fromkeys(("Loop", "Scan", "SequenceConstruct", "SequenceInsert", "Where"), _ANY),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), (2,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (5, 6)),
    **dict.fromkeys(("BiasSoftmax", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (1,)),
}
_NO_GRADIENT = frozenset(
    """ArgMax ArgMin Cos Equal EyeLike Greater GreaterOrEqual Less LessOrEqual NonZero
    RandomNormalLike RandomUniformLike Range Shape Sin Size""".split()  # noqa: SIM905
)
# Ops that pass their elements through, at most rearranged or cast.
VIEWS = ("Cast", "CastLike", "Identity", "Transpose", *sorted(RESHAPES))


class Kind(IntEnum):
    """If a tensor has several uses, the highest kind decides its role."""

    FIXED = 0
    OPERAND = 1
    LAYER = 2
    STATISTIC = 3


class Use(NamedTuple):
    kind: Kind
    direct: bool  # the tensor reaches `node` through views alone
    node: onnx_ir.Node | None  # None where the tensor is returned
    position: int


class Uses:
    def __init__(self, graph: onnx_ir.Graph) -> None:
        self.nodes = live_nodes(graph)
        self.data = downstream(self.nodes, data_inputs(graph))  # their elements depend on the inputs
        layers = [node for node in self.nodes if node.op_type in LAYER_INPUTS and node.op_type != "Gather"]
        self.after_layers = downstream(self.nodes, (output for node in layers for output in node.outputs))
        self.has_layers = bool(layers)
        self._best: dict[onnx_ir.Value, Use] = {}
        for node in reversed(self.nodes):
            self._add_uses(node)

    def of(self, value: onnx_ir.Value) -> Use | None:
        returned = Use(Kind.OPERAND, True, None, 0) if value.is_graph_output() else None
        return self._best.get(value, returned)

    def _add_uses(self, node: onnx_ir.Node) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None and value not in self.data:
                use = Use(_kind(node, position), True, node, position)
                if use.kind != Kind.FIXED and node.outputs[0] not in self.data:
                    use = self._final_use(use, node)
                if value not in self._best or _rank(use) >= _rank(self._best[value]):
                    self._best[value] = use

    def _final_use(self, own: Use, node: onnx_ir.Node) -> Use:
        """For an operand of a node that reads only weights: the use of that node's results."""
        later = [use for output in node.outputs if (use := self.of(output))]
        best = max(later, key=_rank, default=own._replace(kind=Kind.FIXED))
        if node.op_type in (*VIEWS, "QuantizeLinear", "DequantizeLinear") or best.kind == Kind.FIXED:
            return best
        if own.kind > best.kind and node.op_type != "Gather":
            return own
        # A running statistic is updated in place, so a tensor that one is computed from is not one itself.
        return best._replace(kind=Kind.FIXED if best.kind == Kind.STATISTIC else best.kind, direct=False)


def _rank(use: Use) -> tuple[Kind, bool, bool]:
    return use.kind, use.node is not None, use.direct


def _kind(node: onnx_ir.Node, position: int) -> Kind:
    op = node.op_type
    if op == "BatchNormalization" and position >= 3:
        return Kind.STATISTIC
    if position in LAYER_INPUTS.get(op, ()):
        return Kind.LAYER
    to_integers = op == "Cast" and not onnx_ir.DataType(node.attributes["to"].value).is_floating_point()
    if op in FLAT or op in _NO_GRADIENT or to_integers:
        return Kind.FIXED
    return Kind.OPERAND if position == 0 or position in _OPERAND_INPUTS.get(op, ()) else Kind.FIXED
