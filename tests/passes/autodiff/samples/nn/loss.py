import numpy as np
import torch
import torch.nn.functional as F

from tests.passes.autodiff.sample import Sample, cross, uniform


def loss(op, shape, reduction, weighted, ignored):
    target = np.random.default_rng(1).integers(0, shape[1], (shape[0], *shape[2:]))
    attrs = {"reduction": reduction}
    if ignored is not None:
        target.flat[::3] = attrs["ignore_index"] = ignored
    labels = torch.tensor(target)

    def reference(x, weight=None):
        log_prob = x.log_softmax(1) if op == "SoftmaxCrossEntropyLoss" else x
        # PyTorch has no gradient for the class weights, so they are applied here.
        losses = F.nll_loss(log_prob, labels, ignore_index=attrs.get("ignore_index", -1), reduction="none")
        weights = (labels != attrs.get("ignore_index", -1)) * (weight[labels % shape[1]] if weighted else 1)
        losses = losses * weights
        result = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]
        return result if log_prob is x else (result, log_prob)

    inputs = [shape, target, uniform(shape[1], 0.5, 2) if weighted else None]
    return Sample(op, inputs, reference, attrs, outputs=2 if op == "SoftmaxCrossEntropyLoss" else 1)


CHOICES = cross(reduction=["none", "sum", "mean"], weighted=[False, True], ignored=[None, 2, -100])
SAMPLES = [
    *(loss("NegativeLogLikelihoodLoss", (3, 4, 2, 2), **case) for case in CHOICES),
    *(loss("SoftmaxCrossEntropyLoss", (5, 4), **case) for case in CHOICES),
    loss("SoftmaxCrossEntropyLoss", (2, 4, 3), "mean", weighted=True, ignored=7),
]
