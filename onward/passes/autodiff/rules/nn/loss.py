"""Losses."""

from onward.ir import Node, Value, op
from onward.passes.autodiff.registry import composite


def _negative_log_likelihood(node: Node, x: Value, target: Value, weight: Value | None = None) -> Value:
    counted = ~target.equal(node.attrs["ignore_index"]) if "ignore_index" in node.attrs else None
    if counted is not None:
        target = target.masked(counted)
    losses = -op.GatherElements(x, target.unsqueeze(1), axis=1).squeeze(1)
    weights = None if weight is None else weight.take(target)
    if counted is not None:  # Where and not a multiplication, since an ignored row may hold -inf
        losses = op.Where(counted, losses, 0)
        weights = counted.astype(x.dtype) if weights is None else op.Where(counted, weights, 0)
    if weights is not None:
        losses = losses * weights
    if node.attrs["reduction"] == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if node.attrs["reduction"] == "sum" else losses


composite("NegativeLogLikelihoodLoss")(_negative_log_likelihood)


@composite("SoftmaxCrossEntropyLoss")
def _cross_entropy(node: Node, scores: Value, labels: Value, weight: Value | None = None) -> list[Value]:
    log_prob = op.LogSoftmax(scores, axis=1)
    return [_negative_log_likelihood(node, log_prob, labels, weight), log_prob][: len(node.outputs)]
