"""Finds attention among a graph's standard ops, as exporters write it. Runs before autodiff."""

import math
from collections.abc import Container
from dataclasses import dataclass

from onward.backends.cpu.lowerings.arguments import MOST_ELEMENTS
from onward.backends.cpu.lowerings.matmul.views import is_moderate
from onward.ir import Graph, Node, Shape, Value, constant, op, scalar_of
from onward.ir.ops.flash_attention import attention
from onward.ir.types import FLOAT32

# With fewer, the scores stay in the cache anyway, and to keep them is faster than to compute them again.
_LEAST_KEYS = 256
_LEAST_QUERIES = 32
# One head's keys and values must fit the scratch memory.
_MOST_KEYS = 1 << 20
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class _Match:
    product: Node  # of the queries and the keys
    batch: Shape  # the axes against which the mask broadcasts
    scale: float
    masking: Node | None  # an Add or a Where
    scores_at: int  # among its inputs
    mends: bool


def fuse_attention(graph: Graph) -> Graph:
    """Before: prepared. After: long attention whose scores and weights nothing else reads is one op."""
    if not any(node.op == "Softmax" and max(node.outputs[0].shape) >= _LEAST_KEYS for node in graph.nodes):
        return graph
    finder, new = _Finder(graph), dict[Value, Value]()

    def fuse(node: Node, inputs: list[Value | None]) -> Value | None:
        new.update(
            {old: x for old, x in zip(node.inputs, inputs, strict=True) if old is not None and x is not None}
        )
        match = finder.match(node)
        return None if match is None else _fused(match, node, new)

    return graph.rewrite(fuse)


def _fused(match: _Match, last: Node, new: dict[Value, Value]) -> Value:
    (q, of_q), (k, of_k) = (_unscaled(new[x]) for x in match.product.operands)
    operands = (q, match.product), (k.mT, match.product), (new[last.operands[1]], last)
    q, k, v = (
        x.expand((*node.outputs[0].shape[:-2], *x.shape[-2:])).reshape((*match.batch, *x.shape[-2:]))
        for x, node in operands
    )
    mask = None
    if masking := match.masking:
        parts = [new[x] for x in masking.operands]
        parts[match.scores_at] = constant(0, FLOAT32)
        mask = op.Where(*parts) if masking.op == "Where" else parts[1 - match.scores_at]
    result = attention(q, k, v, mask, match.scale * of_q * of_k, mends=match.mends)
    return result.reshape(last.outputs[0].shape)


def _unscaled(x: Value) -> tuple[Value, float]:
    """`x` without a constant factor, and that factor."""
    if (node := x.made_by("Mul", "Div")) is None:
        return x, 1.0
    for inner, other in (node.operands, node.operands[::-1]) if node.op == "Mul" else (node.operands,):
        if (factor := scalar_of(other)) and inner.shape == x.shape and is_moderate(factor):
            return inner, factor if node.op == "Mul" else 1 / factor
    return x, 1.0


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._may_train = _reached_by_floats(graph)

    def match(self, last: Node) -> _Match | None:
        """`last` would be the product of the weights and the values."""
        if last.op != "MatMul" or not _is_long(last, last.operands[0]):
            return None
        if last.outputs[0].shape[:-1] != last.operands[0].shape[:-1]:  # several values share the weights
            return None
        weights = self._unshaped(last.operands[0])
        mended = self._before_mending(weights)
        softmax = mended.made_by("Softmax") if mended is not None else self._only_read(weights, "Softmax")
        if softmax is None or softmax.attrs["axis"] not in (-1, weights.ndim - 1):
            return None
        masked = self._unshaped(softmax.operands[0])
        masking = self._only_read(masked, "Add", "Where")
        for at, scores in self._unmasked(masking) if masking else [(0, masked)]:
            product, scale = self._scaled_product(scores)
            if product and _is_long(product, product.outputs[0]):
                return _Match(product, masked.shape[:-2], scale, masking, at, mended is not None)
        return None

    def _only_read(self, x: Value, *ops: str) -> Node | None:
        return x.made_by(*ops) if self._graph.uses(x) == 1 else None

    def _unshaped(self, x: Value) -> Value:
        """From before its batch axes were regrouped."""
        node = self._only_read(x, "Reshape")
        return node.operands[0] if node and node.operands[0].shape[-2:] == x.shape[-2:] else x

    def _before_mending(self, x: Value) -> Value | None:
        if (node := self._only_read(x, "Where")) is None:
            return None
        condition, zero, weights = node.operands
        test = self._only_read(condition, "IsNaN")
        alone = self._graph.uses(weights) == 2 and weights.shape == x.shape
        return weights if test and test.operands[0] is weights and scalar_of(zero) == 0 and alone else None

    def _unmasked(self, masking: Node) -> list[tuple[int, Value]]:
        """The inputs that may be the scores. A finite filling is no sum: it stops a gradient."""
        operands, first, keys = masking.operands, int(masking.op == "Where"), masking.outputs[0].shape[-1]
        return [
            (at, operands[at])
            for at, other in ((first, operands[first + 1]), (first + 1, operands[first]))
            if operands[at].shape == masking.outputs[0].shape
            and (scalar_of(other) == -math.inf if first else other not in self._may_train)
            and math.prod((operands[0] if first else other).shape[:-1]) * keys < MOST_ELEMENTS
        ]

    def _scaled_product(self, scores: Value) -> tuple[Node | None, float]:
        scores = self._unshaped(scores)
        inner, scale = _unscaled(scores) if self._graph.uses(scores) == 1 else (scores, 1.0)
        return self._only_read(self._unshaped(inner), "MatMul"), scale


def _is_long(product: Node, scores: Value) -> bool:
    tensors = *product.operands, *product.outputs
    if scores.dtype != FLOAT32 or scores.static or any(x.ndim < 2 or min(x.shape) < 1 for x in tensors):
        return False
    heads, (queries, keys) = math.prod(product.outputs[0].shape[:-2]), scores.shape[-2:]
    fits = all(heads * math.prod(x.shape[-2:]) < MOST_ELEMENTS for x in tensors if x is not scores)
    size = product.operands[0].shape[-1] if scores is product.outputs[0] else product.outputs[0].shape[-1]
    return fits and size <= _WIDEST_HEAD and queries >= _LEAST_QUERIES and _LEAST_KEYS <= keys <= _MOST_KEYS


def _reached_by_floats(graph: Graph) -> Container[Value]:
    reached = {x for x in graph.inputs.values() if x.is_float}
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands):
            reached.update(y for y in node.outputs if y.is_float)
    return reached
