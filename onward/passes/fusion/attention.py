"""Finds attention among a graph's standard ops, and replaces it with the flash attention op."""

import math
from collections.abc import Container
from dataclasses import dataclass

from onward.ir import DType, Graph, Node, Shape, Value, array_of, constant, op, scalar_of
from onward.ir.ops.flash_attention import Dropout, attention
from onward.ir.types import INT32
from onward.passes.fusion.gemm import is_moderate
from onward.passes.layout import split_transpose
from onward.passes.patterns import AnyOf, Capture, Match, Op, Scalar

_SCALED = Op(("Mul", "Div"), "x", Scalar("factor", is_moderate))
# The attention weights. Exporters set the NaN rows of fully masked queries to zero with a Where.
_WEIGHTS = AnyOf(
    Op("Softmax", name="softmax", single_use=True),
    Op(
        "Where",
        Op("IsNaN", "softmax", single_use=True),
        Scalar(where=lambda number: number == 0),
        Op("Softmax", name="softmax"),
        single_use=True,
    ),
)
# Dropout, with the mask that random_mask.py builds.
_KEPT = Op(
    "Greater",
    Op(
        "Mul",
        Capture("coarse", lambda x: x.dtype == INT32 and x.shape[-1:] == (1,)),
        Capture("fine", lambda x: x.ndim == 1),
    ),
    Scalar("threshold"),
)
_DROPOUT = Op(
    "Mul",
    Capture("weights"),
    Op("Mul", Op("Cast", AnyOf(_KEPT, Op("Reshape", _KEPT, "_"))), Scalar("keep_scale"), name="scales"),
    single_use=True,
)
# A key whose mask is this far below another's gets no weight with any realistic score.
MASKED_OUT = 1e8


@dataclass(frozen=True, kw_only=True)
class AttentionLimits:
    """The cases that a backend's attention kernel can take, and for which it is faster than separate ops."""

    dtypes: Container[DType]
    min_queries: int
    min_keys: int
    max_keys: int
    max_head_size: int
    max_elements: int  # of the mask, the result and each operand
    has_dropout: bool


@dataclass(frozen=True)
class _Attention:
    matmul: Node  # of the queries and the keys
    shape: Shape  # of the scores, against which the mask broadcasts
    scale: float
    masking: Node | None  # an Add or a Where
    scores_at: int  # the position of the scores among the inputs of `masking`
    zero_nan_rows: bool
    dropout: Match | None


def fuse_attention(graph: Graph, limits: AttentionLimits) -> Graph:
    """Runs before autodiff. Attention is fused only if nothing else reads its scores or its weights."""
    if not any(
        node.op == "Softmax" and max(node.outputs[0].shape) >= limits.min_keys for node in graph.nodes
    ):
        return graph
    finder, new = _Finder(graph, limits), dict[Value, Value]()

    def fuse(node: Node, inputs: list[Value | None]) -> Value | None:
        new.update(zip(node.operands, [x for x in inputs if x is not None], strict=True))
        found = finder.find(node)
        return None if found is None else _fused(found, node, new)

    return graph.rewrite(fuse)


def _fused(found: _Attention, last: Node, new: dict[Value, Value]) -> Value:
    (q, q_scale), (k, k_scale) = (_unscaled(new[x]) for x in found.matmul.operands)
    operands = (q, found.matmul), (k.mT, found.matmul), (new[last.operands[1]], last)
    q, k, v = (x.expand((*node.outputs[0].shape[:-2], *x.shape[-2:])) for x, node in operands)
    q = q.reshape((*found.shape[:-1], q.shape[-1]))
    if _count_heads(_unrepeated(k)) == _count_heads(_unrepeated(v)):
        k, v = _unrepeated(k), _unrepeated(v)
    batch = q.shape[:-2] if _count_heads(k) == _count_heads(q) else tuple(n for n in k.shape[:-2] if n > 1)
    k, v = (x.reshape((*batch, *x.shape[-2:])) for x in (k, v))
    mask, dropout = None, None
    if masking := found.masking:
        parts = [new[x] for x in masking.operands]
        parts[found.scores_at] = constant(0, q.dtype)
        mask = op.Where(*parts) if masking.op == "Where" else parts[1 - found.scores_at]
        if masking.op == "Where" and scalar_of(parts[3 - found.scores_at]) != -math.inf:
            q = _without_filled_rows(q, mask)
    if drops := found.dropout:
        numbers = int(drops.scalar("threshold")), drops.scalar("keep_scale")
        dropout = Dropout(new[drops["coarse"]], new[drops["fine"]], *numbers)
    scale = found.scale * q_scale * k_scale
    result = attention(q, k, v, mask, scale, zero_nan_rows=found.zero_nan_rows, dropout=dropout)
    return result.reshape(last.outputs[0].shape)


def _count_heads(x: Value) -> int:
    return math.prod(x.shape[:-2])


def _unrepeated(y: Value) -> Value:
    """The matrices of `y`, from before they were regrouped or copied for several consecutive heads."""
    node = y.made_by("Expand", "Reshape", "Transpose")
    if node is None or (x := node.operands[0]).ndim < 2:
        return y
    if node.op == "Transpose":
        swaps = split_transpose(y)[1] == (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2)
        return _unrepeated(x).mT if swaps else y
    batch = (1,) * (y.ndim - x.ndim) + x.shape[:-2]
    kept = max((axis + 1 for axis, size in enumerate(batch) if size > 1), default=0)
    keeps_order = node.op == "Reshape" or batch[:kept] == y.shape[:kept]
    return _unrepeated(x) if keeps_order and x.shape[-2:] == y.shape[-2:] else y


def _without_filled_rows(q: Value, mask: Value) -> Value:
    """A row that is all filling has even weights and passes no gradient on, as has a query of zeros."""
    sees = mask.max(-1 if mask.ndim else None, keepdims=True).equal(0)
    return q if sees.static and array_of(sees).all() else op.Where(sees, q, 0)


def _unscaled(y: Value) -> tuple[Value, float]:
    """Splits `y` into a tensor and a constant factor."""
    if (found := _SCALED.match(y)) and found["x"].shape == y.shape:
        return found["x"], found.scalar("factor") if y.made_by("Mul") else 1 / found.scalar("factor")
    return y, 1.0


class _Finder:
    def __init__(self, graph: Graph, limits: AttentionLimits) -> None:
        self._graph, self._limits = graph, limits
        self._may_need_gradient = _depending_on_float_inputs(graph)

    def find(self, last: Node) -> _Attention | None:
        """The attention that ends in `last`, which is then the matmul of the weights and the values."""
        if last.op != "MatMul" or not self._is_within_limits(last, last.operands[0]):
            return None
        if last.outputs[0].shape[:-1] != last.operands[0].shape[:-1]:  # several values share the weights
            return None
        weights = self._before_reshape(last.operands[0])
        if dropout := self._dropout(weights):
            weights = self._before_reshape(dropout["weights"])
        if not (found := _WEIGHTS.match(weights, self._graph)):
            return None
        softmax, zero_nan_rows = found.node("softmax"), found["softmax"] is not weights
        if self._graph.uses(found["softmax"]) != 1 + zero_nan_rows or found["softmax"].shape != weights.shape:
            return None
        if softmax.attrs["axis"] not in (-1, weights.ndim - 1):
            return None
        masked = self._before_reshape(softmax.operands[0])
        masking = self._single_use(masked, "Add", "Where")
        shape = masked.shape if masking or masked.shape[-2:] == weights.shape[-2:] else weights.shape
        for at, scores in self._possible_scores(masking) if masking else [(0, masked)]:
            matmul, scale = self._scaled_matmul(scores)
            if matmul and self._is_within_limits(matmul, matmul.outputs[0]):
                # Both matmuls may stack the queries of the heads that share their keys.
                rows = matmul.outputs[0].shape[-2]
                if rows == last.operands[0].shape[-2] and rows % shape[-2] == 0:
                    return _Attention(matmul, shape, scale, masking, at, zero_nan_rows, dropout)
        return None

    def _dropout(self, y: Value) -> Match | None:
        found = _DROPOUT.match(y, self._graph) if self._limits.has_dropout else None
        if found and found["scales"].shape == found["weights"].shape == y.shape:
            return found if found["fine"].size % y.shape[-1] == 0 else None
        return None

    def _single_use(self, x: Value, *ops: str) -> Node | None:
        return x.made_by(*ops) if self._graph.uses(x) == 1 else None

    def _before_reshape(self, x: Value) -> Value:
        """Looks through a Reshape that only regroups the batch axes, or with shared keys also the queries."""
        node = self._single_use(x, "Reshape")
        is_regrouped = node and node.operands[0].ndim > 1 and node.operands[0].shape[-1:] == x.shape[-1:]
        return node.operands[0] if node and is_regrouped else x

    def _possible_scores(self, masking: Node) -> list[tuple[int, Value]]:
        """The inputs of `masking` that may be the scores, with their positions."""
        operands, first, keys = masking.operands, int(masking.op == "Where"), masking.outputs[0].shape[-1]
        return [
            (at, operands[at])
            for at, other in ((first, operands[first + 1]), (first + 1, operands[first]))
            if operands[at].shape == masking.outputs[0].shape
            and (self._is_filling(other) if first else other not in self._may_need_gradient)
            and math.prod((operands[0] if first else other).shape[:-1]) * keys <= self._limits.max_elements
        ]

    def _is_filling(self, x: Value) -> bool:
        """A Where stops the gradient, which an additive mask does only where it leaves no weight."""
        return (scalar_of(x) or 0) <= -MASKED_OUT

    def _scaled_matmul(self, scores: Value) -> tuple[Node | None, float]:
        scores = self._before_reshape(scores)
        inner, scale = _unscaled(scores) if self._graph.uses(scores) == 1 else (scores, 1.0)
        return self._single_use(self._before_reshape(inner), "MatMul"), scale

    def _is_within_limits(self, matmul: Node, scores: Value) -> bool:
        """`scores` is the matmul's tensor of [queries, keys]: its result or its left operand."""
        limits, y, tensors = self._limits, matmul.outputs[0], (*matmul.operands, *matmul.outputs)
        if (
            scores.dtype not in limits.dtypes
            or scores.static
            or any(x.ndim < 2 or min(x.shape) < 1 for x in tensors)
        ):
            return False
        heads, (queries, keys) = math.prod(y.shape[:-2]), scores.shape[-2:]
        return (
            all(heads * math.prod(x.shape[-2:]) <= limits.max_elements for x in tensors if x is not scores)
            and (matmul.operands[0] if scores is y else y).shape[-1] <= limits.max_head_size
            and limits.min_queries <= queries
            and limits.min_keys <= keys <= limits.max_keys
        )


def _depending_on_float_inputs(graph: Graph) -> Container[Value]:
    reached = {x for x in graph.inputs.values() if x.is_float}
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands):
            reached.update(y for y in node.outputs if y.is_float)
    return reached
