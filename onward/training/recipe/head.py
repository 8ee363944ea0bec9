"""A model's last linear layer in a trace: the features that it reads, and how its weights are stored."""

from dataclasses import dataclass

import numpy as np

from onward.frontend.losses.base import reached_by_inputs
from onward.frontend.state import Parameter
from onward.frontend.trace import Trace
from onward.ir import Array, Node, Value
from onward.ir.schema import VIEWS


@dataclass(frozen=True)
class Stored:
    """A parameter, and for each element of a layer's operand its place in that parameter."""

    parameter: Parameter
    places: Array

    def read(self) -> Array:
        return np.asarray(self.parameter.numpy().ravel()[self.places])

    def write(self, operand: Array) -> None:
        elements = np.empty(self.places.size, self.parameter.dtype)
        elements[self.places] = operand
        self.parameter.assign(elements.reshape(self.parameter.shape))


@dataclass(frozen=True)
class Head:
    """`weight` is [outputs, features]. It and `bias` are None unless they are plain trainable parameters."""

    features: Value  # [rows, features], averaged over positions as the model's own pooling would
    outputs: int
    weight: Stored | None
    bias: Stored | None


def find_head(scores: Value, trace: Trace) -> Head | None:
    """None unless `scores` has a vector for each row, and comes from one linear layer or 1x1 convolution."""
    data = reached_by_inputs([scores])
    value, added = scores, None
    while (node := value.node) is not None:
        # Binary classifiers may give 1 - p beside p.
        read = [x for x in node.operands if x in data and not (node.op == "Concat" and x.made_by("Sub"))]
        if len(read) != 1:
            return None
        if node.op in ("Conv", "Gemm", "MatMul"):
            return _head_at(node, added, scores, trace) if read[0] is node.operands[0] else None
        added = next((x for x in node.operands if x not in data), None) if node.op == "Add" else added
        value = read[0]
    return None


def _head_at(layer: Node, added: Value | None, scores: Value, trace: Trace) -> Head | None:
    x, w, *own_bias = layer.operands
    is_conv = layer.op == "Conv"
    outputs_first = is_conv or bool(layer.attrs.get("transB"))
    outputs, axis = w.shape[0 if outputs_first else -1], 1 if is_conv else x.ndim - 1
    if x.ndim < 2 or w.size != outputs * x.shape[axis] or scores.size != x.shape[0] * outputs:
        return None
    positions = [other for other in range(1, x.ndim) if other != axis]
    weight, bias = _stored(w, trace), _stored(own_bias[0] if own_bias else added, trace)
    if weight:
        places = weight.places.reshape(outputs, -1) if outputs_first else weight.places.reshape(-1, outputs).T
        weight = Stored(weight.parameter, places)
    bias = Stored(bias.parameter, bias.places.ravel()) if bias and bias.places.size == outputs else None
    return Head(x.mean(positions) if positions else x, outputs, weight, bias)


def _stored(operand: Value | None, trace: Trace) -> Stored | None:
    if operand is None or operand.static:
        return None
    if move := operand.made_by("Cast", "Transpose", *VIEWS):
        inner = _stored(move.operands[0], trace)
        if inner is None:
            return None
        places = inner.places.transpose(move.attrs.get("perm")) if move.op == "Transpose" else inner.places
        return Stored(inner.parameter, places.reshape(operand.shape))
    state = next((state for state, value in trace.reads.items() if value is operand), None)
    return (
        Stored(state, np.arange(operand.size).reshape(operand.shape))
        if isinstance(state, Parameter) and not state.frozen
        else None
    )
