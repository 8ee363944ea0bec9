"""Finds the logits behind a model's last activation, from which cross-entropy is numerically stable."""

import math
from typing import NamedTuple

from onward.ir import Node, Value, full, op, replay
from onward.ir.schema import RESHAPES
from onward.passes.patterns import Op, Scalar

_ACTIVATIONS = ("LogSoftmax", "Sigmoid", "Softmax")
# How scikit-learn's binary classifiers end: 1 - p beside p.
_BINARY = Op("Concat", Op("Sub", Scalar(where=lambda one: one == 1), "p"), Op("Sigmoid", "logit", name="p"))


class Activated(NamedTuple):
    activation: Node
    moves: list[Node]  # from the output back to the activation

    def logits(self) -> Value:
        """The activation's input, arranged as the output is."""
        x = self.activation.operands[0]
        for move in reversed(self.moves):
            (x,) = replay(move, [x, *move.inputs[1:]])
        return x

    def normalises(self, axis: int) -> bool:
        """Whether a softmax runs over what has become `axis` of the output."""
        for move in self.moves:
            x, y = move.operands[0], move.outputs[0]
            if move.op == "Transpose":
                axis = (move.attrs.get("perm") or range(x.ndim)[::-1])[axis]
                continue
            # An axis keeps its length and its stride across a reshape.
            layouts = [(size, stride_of(x, other)) for other, size in enumerate(x.shape)]
            if (layout := (y.shape[axis], stride_of(y, axis))) not in layouts:
                return False
            axis = layouts.index(layout)
        return bool(self.activation.attrs["axis"] % self.activation.outputs[0].ndim == axis)


def last_activation(y: Value, *kinds: str) -> Activated | None:
    """The node of one of `kinds` whose result `y` is, perhaps rearranged or cast."""
    moves = []
    while (move := y.made_by("Cast", "Identity", "Transpose", *RESHAPES)) and y.is_float:
        moves.append(move)
        y = move.operands[0]
    activation = y.made_by(*kinds)
    return None if activation is None else Activated(activation, moves)


def stride_of(x: Value, axis: int) -> int:
    return math.prod(x.shape[axis + 1 :])


def plain_activation(y: Value) -> Value:
    """A file's output, with reshapes, transposes and logarithms folded into its last activation."""
    node = y.node
    if node is None or y.static:
        return y
    if node.op in (*RESHAPES, "Identity"):
        x = node.operands[0]
        while earlier := x.made_by(*RESHAPES, "Identity"):
            x = earlier.operands[0]
        inner = plain_activation(x)
        return inner.reshape(y.shape) if inner.made_by(*_ACTIVATIONS) else y
    if node.op == "Log" and (softmax := plain_activation(node.operands[0]).made_by("Softmax")):
        return op.LogSoftmax(softmax.operands[0], **softmax.attrs)
    if node.op == "Transpose" and (activation := node.operands[0].made_by(*_ACTIVATIONS)):
        order = node.attrs.get("perm") or tuple(reversed(range(y.ndim)))
        attrs = {name: order.index(axis % y.ndim) for name, axis in activation.attrs.items()}
        return op[activation.op](activation.operands[0].transpose(order), **attrs)
    if (found := _BINARY.match(y)) and found["p"].shape[axis := node.attrs["axis"]] == 1:
        logit = found["logit"]
        return op.Softmax(op.Concat(full(logit.type, 0), logit, axis=axis), axis=axis)
    return y
