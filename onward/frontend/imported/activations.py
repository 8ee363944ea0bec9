"""Rewrites a model's final activation as a single node, so that a loss can take its logits."""

from onward.ir import Value, full, op
from onward.ir.schema import RESHAPES
from onward.passes.patterns import Op, Scalar

_ACTIVATIONS = ("LogSoftmax", "Sigmoid", "Softmax")
# How scikit-learn's binary classifiers end: 1 - p beside p.
_BINARY = Op("Concat", Op("Sub", Scalar(where=lambda one: one == 1), "p"), Op("Sigmoid", "logit", name="p"))


def plain_activation(y: Value) -> Value:
    """A value equal to `y`, with reshapes, transposes and logarithms folded into its activation."""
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
