"""The losses of `nn.functional`, with PyTorch's formulas. Unlike there, a target is never broadcast."""

import math
from typing import Any

from onward.errors import OnwardError, ShapeError
from onward.frontend.losses.base import Mean, like_output, widened
from onward.frontend.losses.binary import binary_losses, from_probabilities
from onward.frontend.losses.classes import IGNORED
from onward.frontend.losses.regression import huber
from onward.frontend.nn.arguments import in_range, one_of
from onward.frontend.tensor import Tensor, as_value
from onward.frontend.tensor.functions import where
from onward.frontend.tensor.indexing import require_below


def cross_entropy(
    input: Tensor,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` holds logits with the classes on axis 1, and `target` labels or probabilities."""
    if in_range("label_smoothing", label_smoothing) > 1:
        raise OnwardError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if not as_value(target).is_float:
        return _of_labels(input, target, weight, ignore_index, reduction, label_smoothing, are_logits=True)
    logits, wanted = (_classes_last(x) for x in _pair(input, target))
    wanted = wanted * (1 - label_smoothing) + label_smoothing / logits.size(-1)
    return _reduced(-(logits.log_softmax(-1) * wanted * _class_weights(weight, logits)).sum(-1), reduction)


def nll_loss(
    input: Tensor, target: Any, weight: Any = None, *, ignore_index: int = IGNORED, reduction: str = "mean"
) -> Tensor:
    """`input` holds log-probabilities with the classes on axis 1."""
    return _of_labels(input, target, weight, ignore_index, reduction, 0, are_logits=False)


def binary_cross_entropy(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    scores, are_logits = from_probabilities(input.value)
    return _reduced(
        Tensor(binary_losses(scores, as_value(target), weight, None, are_logits=are_logits)), reduction
    )


def binary_cross_entropy_with_logits(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    losses = binary_losses(widened(input.value), as_value(target), weight, pos_weight, are_logits=True)
    return _reduced(Tensor(losses), reduction)


def kl_div(input: Tensor, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The reduction "batchmean" gives the divergence of a row."""
    log_q, p = _pair(input, target)
    # A class that the target rules out adds nothing.
    losses = p.exp() * (p - log_q) if log_target else p * (where(p > 0, p, 1).log() - where(p > 0, log_q, 0))
    if reduction == "batchmean":
        return _reduced(losses, "mean", len(losses) if losses.ndim else 1)
    return _reduced(losses, reduction)


def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    return _reduced(_error(input, target).square(), reduction)


def l1_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    return _reduced(_error(input, target).abs(), reduction)


def huber_loss(input: Tensor, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    if not delta > 0:
        raise OnwardError(f"delta must be above 0, not {delta}.")
    return _reduced(Tensor(huber(_error(input, target).value, delta)), reduction)


def smooth_l1_loss(input: Tensor, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if in_range("beta", beta) == 0:
        return l1_loss(input, target, reduction=reduction)
    return _reduced(huber_loss(input, target, "none", beta) / beta, reduction)


def gaussian_nll_loss(
    input: Tensor, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    variance = Tensor(widened(as_value(var))).to(_widened(input))
    if 0 < variance.ndim == input.ndim - 1:
        variance = variance.unsqueeze(-1)
    variance = variance + (variance.clamp(eps) - variance).detach()  # the floor does not stop the gradient
    losses = (variance.log() + _error(input, target).square() / variance) / 2
    return _reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    rate, counts = _pair(input, target)
    losses = rate.exp() - counts * rate if log_input else rate - counts * (rate + eps).log()
    if full:  # Stirling's approximation of log(counts!)
        n = counts.clamp(1)
        losses = losses + where(counts > 1, n * n.log() - n + (2 * math.pi * n).log() / 2, 0)
    return _reduced(losses, reduction)


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    lead, sign = _pair(_error(input1, input2), target)
    return _reduced((margin - lead * sign).clamp(0), reduction)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    a, b = _widened(input1), _widened(input2)
    lengths = ((a.square().sum(-1) + 1e-12) * (b.square().sum(-1) + 1e-12)).sqrt()
    cosine, sign = _pair((a * b).sum(-1) / lengths, target)
    losses = where(sign == 1, 1 - cosine, where(sign == -1, (cosine - margin).clamp(0), 0))
    return _reduced(losses, reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    def distance(a: Tensor, b: Tensor) -> Tensor:
        return (_widened(a) - b + eps).norm(p, -1)

    far = distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return _reduced((margin + distance(anchor, positive) - far).clamp(0), reduction)


def _of_labels(
    input: Tensor,
    target: Any,
    weight: Any,
    ignored: int,
    reduction: str,
    smoothing: float,
    *,
    are_logits: bool,
) -> Tensor:
    scores, labels = _classes_last(_widened(input)), Tensor(as_value(target))
    if labels.value.is_float or labels.shape != scores.shape[:-1]:
        raise ShapeError(
            f"The scores are {input.value.type} with the classes on axis 1, so the target must be integers "
            f"{list(scores.shape[:-1])}, not {labels.value.type}."
        )
    classes, labels = scores.size(-1), labels.long()
    problem = f"The label {{}} is outside the model's classes, 0 to {classes - 1}."
    require_below(labels.value, classes, problem, exempt=ignored)
    kept = labels >= 0 if ignored < 0 else labels != ignored
    # Where, not a multiplication: an ignored row may hold infinities, which would make its gradient NaN.
    scores, labels = where(kept[..., None], scores, 0), where(kept, labels, 0)
    log_p, weights = scores.log_softmax(-1) if are_logits else scores, _class_weights(weight, scores)
    shares = kept.to(scores) * (weights if weight is None else weights[labels])
    losses = -log_p.gather(-1, labels[..., None]).squeeze(-1) * shares
    if smoothing:
        losses = losses * (1 - smoothing) - (log_p * weights).sum(-1) * kept * (smoothing / classes)
    return _reduced(losses, reduction, shares.sum())


def _class_weights(weight: Any, scores: Tensor) -> Tensor:
    weights = Tensor(as_value(1 if weight is None else weight)).to(scores)
    if weight is not None and weights.shape != scores.shape[-1:]:
        raise ShapeError(f"weight is {weights.value.type}, but there are {scores.size(-1)} classes.")
    return weights


def _classes_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1) if x.ndim > 2 else x


def _widened(x: Tensor) -> Tensor:
    return Tensor(widened(x.value)) if x.is_floating_point() else x.float()


def _pair(input: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    y = _widened(input)
    return y, Tensor(like_output(as_value(target), y.value))


def _error(input: Tensor, target: Any) -> Tensor:
    y, wanted = _pair(input, target)
    return y - wanted


def _reduced(losses: Tensor, reduction: str, count: Tensor | int | None = None) -> Tensor:
    if one_of("reduction", reduction, ("mean", "sum", "none")) != "mean":
        return losses.sum() if reduction == "sum" else losses
    counted = Tensor(as_value(losses.numel() if count is None else count)).to(losses)
    # Zero, where PyTorch gives NaN, if every target is ignored.
    return Mean((losses.sum() / where(counted > 0, counted, 1)).value, counted.value)
