"""Cross-entropy over a large vocabulary, without ever holding the scores of all tokens."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from onward import passes
from onward.frontend.losses.base import reached_by_inputs
from onward.frontend.state import Parameter
from onward.frontend.trace import current_trace
from onward.ir import Node, Value, ancestors, constant, op, replay
from onward.ir.ops.gradients import stop_gradient
from onward.ir.schema import ELEMENTWISE, VIEWS
from onward.ir.types import FLOAT32

SCORES_AT_ONCE = 1 << 23
_MATMULS = ("Gemm", "MatMul")


def chunked_loss(logits: Value, picked: Value, labels: Value) -> Value:
    """The summed loss of the `picked` tokens. A negative label does not count.

    The head is run again on a few tokens at a time, and `logits` itself is never computed. Each chunk's
    gradients are taken at once, or the backward pass would need the scores of all chunks.
    """
    hidden, head = _split(logits)
    states, trace = hidden.reshape([-1, hidden.shape[-1]]).take(picked), current_trace()
    trainable = {
        value for state, value in trace.reads.items() if isinstance(state, Parameter) and not state.frozen
    }
    inside = {hidden, *(node.outputs[0] for node in head)}
    operands = dict.fromkeys(x for node in head for x in node.operands if x not in inside)
    weights = [
        x
        for x in operands
        if x in trainable or any(trainable.intersection(n.operands) for n in ancestors([x]))
    ]
    chunks = -(-picked.size * logits.shape[-1] // SCORES_AT_ONCE)
    size, losses, gradients = -(-picked.size // chunks), [], []
    for start in range(0, picked.size, size):
        # Detached, or a head that is tied to the embedding would get the gradient of both uses here.
        chunk = stop_gradient(states.slice(0, start, start + size))
        wanted = labels.slice(0, start, start + size).unsqueeze(1)
        scores, counts = _applied(head, hidden, chunk), wanted >= 0
        log_p = op.LogSoftmax(scores.astype(FLOAT32), axis=1)
        losses.append(-op.GatherElements(log_p, op.Max(wanted, 0), axis=1).masked(counts).sum())
        errors = op.Exp(log_p).masked(counts) - wanted.equal(constant(np.arange(scores.shape[1]))).astype(
            FLOAT32
        )
        gradients.append(
            passes.gradients([(scores, errors.astype(scores.dtype))], [chunk, *weights])
            if trace.training
            else []
        )
    total = stop_gradient(reduce(add, losses))
    for position, (x, parts) in enumerate(
        zip([states, *weights], zip(*gradients, strict=True), strict=False)
    ):
        g = reduce(add, parts) if position else op.Concat(*parts, axis=0)
        total = total + ((x - stop_gradient(x)) * stop_gradient(g)).sum().astype(
            FLOAT32
        )  # zero, with that gradient
    return total


def _split(logits: Value) -> tuple[Value, list[Node]]:
    """The hidden states, and the nodes that make `logits` of them token by token. Or `logits` and none."""
    data, pending, head = reached_by_inputs([logits]), {logits}, list[Node]()
    while len(pending) > 1 or not any(node.op in _MATMULS for node in head):
        last = max(pending, key=lambda value: value.node.serial if value.node else -1)
        node = last.node
        read = [] if node is None else [x for x in node.operands if x in data]
        keeps_tokens = node is not None and (
            (node.op in _MATMULS and read == [node.operands[0]] and not node.attrs.get("transA"))
            or (node.op in VIEWS and read[0].shape[-1:] == last.shape[-1:])
            or (
                node.op in ELEMENTWISE
                and all(
                    x.shape == last.shape if x in data else x.size <= last.shape[-1] for x in node.operands
                )
            )
        )
        if node is None or not keeps_tokens:
            return logits, []
        head.append(node)
        pending = pending - {last} | {*read}
    return pending.pop(), head[::-1]


def _applied(head: Sequence[Node], hidden: Value, rows: Value) -> Value:
    values = {hidden: rows}
    for node in head:
        inputs = [None if x is None else values.get(x, x) for x in node.inputs]
        result = values[node.operands[0]] if node.op in VIEWS else replay(node, inputs)[0]
        values[node.outputs[0]] = rows = result.reshape([rows.shape[0], -1]) if result.ndim > 2 else result
    return rows
