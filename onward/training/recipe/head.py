"""A model's last linear layer in a trace: the features that it reads, and how its weights are stored."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from onward.frontend.losses.base import reached_by_inputs
from onward.frontend.state import Parameter
from onward.frontend.trace import Trace
from onward.ir import Array, Node, Value, ancestors
from onward.ir.schema import VIEWS


@dataclass(frozen=True)
class ParameterView:
    """A layer's operand as a rearranged parameter. `indices` has each element's flat index in it."""

    parameter: Parameter
    indices: Array

    def read(self) -> Array:
        return np.asarray(self.parameter.numpy().ravel()[self.indices])

    def write(self, operand: Array) -> None:
        elements = np.empty(self.indices.size, self.parameter.dtype)
        elements[self.indices] = operand
        self.parameter.assign(elements.reshape(self.parameter.shape))


@dataclass(frozen=True)
class Head:
    """`weight` is [outputs, features]. It and `bias` are None unless they are plain trainable parameters."""

    # [rows, features], averaged as the model's own pooling would, or [rows, *positions, features].
    features: Value
    outputs: int
    weight: ParameterView | None
    bias: ParameterView | None


def find_head(scores: Value, trace: Trace, new: Container[Parameter] = ()) -> Head | None:
    """Finds the linear layer or 1x1 convolution that gives `scores`.

    Under a decoder of `new` layers its input is noise, so the widest feature map that they read stands in.
    """
    head = _last_layer(scores, trace)
    if head is None or head.features.ndim != 4:
        return head
    convolutions = (node.operands for node in ancestors([scores]) if node.op == "Conv")
    maps = [x for x, w, *_ in convolutions if (view := _view_of(w, trace)) and view.parameter in new]
    if len(maps) < 2:
        return head
    return Head(max(maps, key=lambda x: x.shape[1]).moveaxis(1, -1), head.outputs, None, None)


def _last_layer(scores: Value, trace: Trace) -> Head | None:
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
    is_pooled = x.ndim > 1 and scores.size == x.shape[0] * outputs
    is_dense = x.ndim > 2 and scores.ndim > 2 and scores.shape[0] == x.shape[0]
    if not (is_pooled or is_dense):
        return None
    positions = [other for other in range(1, x.ndim) if other != axis]
    features = x.moveaxis(axis, -1) if not is_pooled else x.mean(positions) if positions else x
    if w.size != outputs * x.shape[axis]:  # a wider kernel is not fitted, but its features can be compared
        return None if is_pooled else Head(features, outputs, None, None)
    weight, bias = _view_of(w, trace), _view_of(own_bias[0] if own_bias else added, trace)
    if weight:
        flat = weight.indices
        indices = flat.reshape(outputs, -1) if outputs_first else flat.reshape(-1, outputs).T
        weight = replace(weight, indices=indices)
    bias = replace(bias, indices=bias.indices.ravel()) if bias and bias.indices.size == outputs else None
    return Head(features, outputs, weight, bias)


def _view_of(operand: Value | None, trace: Trace) -> ParameterView | None:
    if operand is None or operand.static:
        return None
    if move := operand.made_by("Cast", "Transpose", *VIEWS):
        inner = _view_of(move.operands[0], trace)
        if inner is None:
            return None
        indices = inner.indices.transpose(move.attrs.get("perm")) if move.op == "Transpose" else inner.indices
        return ParameterView(inner.parameter, indices.reshape(operand.shape))
    state = next((state for state, value in trace.reads.items() if value is operand), None)
    if not isinstance(state, Parameter) or state.frozen:
        return None
    return ParameterView(state, np.arange(operand.size).reshape(operand.shape))
