"""A linear probe: ridge regression on features, tuned by its leave-one-out predictions."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from onward.ir import Array

# One of several classes, a yes or no for each output, or plain numbers.
Kind = Literal["classes", "decisions", "values"]

_PENALTIES = np.logspace(-3, 2, 11)  # relative to the mean eigenvalue of the features' Gram matrix
_TEMPERATURES = np.logspace(-1, 1.6, 14)


class LinearFit(NamedTuple):
    weight: Array  # [outputs, features]
    bias: Array
    losses: Array  # of each row, by the fit on all other rows
    accuracy: float | None  # likewise
    constant_loss: float  # of the best answer that ignores the features


def fit_linear(features: Array, targets: Array, kind: Kind) -> LinearFit:
    """`targets` is [rows, outputs], with classes one-hot.

    For a classifier the regression's answers are scaled into logits, by the factor that gives the lowest
    cross-entropy. That takes one SVD, where logistic regression takes a search for each penalty.
    """
    mean, deviation = features.mean(0, np.float64), features.std(0, np.float64)
    scale = deviation + deviation.mean() + 1e-12  # a feature that is almost constant must not be blown up
    u, s, vt = np.linalg.svd((features - mean) / scale, full_matrices=False)
    prior = targets.mean(0, np.float64)
    centred, offset = targets - prior, _logits_of(prior, kind)
    projected = u.T @ centred

    def trials() -> Iterator[tuple[Array, float, Array]]:
        for penalty in _PENALTIES * np.mean(s * s) + 1e-12:
            kept = s * s / (s * s + penalty)
            leverage = (u * u) @ kept + 1 / len(u)
            left_out = centred - (centred - u @ (kept[:, None] * projected)) / (1 - leverage + 1e-12)[:, None]
            for factor in (1,) if kind == "values" else _TEMPERATURES:
                yield factor * left_out + offset, factor, s / (s * s + penalty)

    outputs, factor, inverse = min(trials(), key=lambda trial: row_losses(trial[0], targets, kind).mean())
    weight = factor * (inverse[:, None] * projected).T @ vt / scale
    losses = row_losses(outputs, targets, kind)
    constant_loss = row_losses(offset[None], targets, kind).mean()
    return LinearFit(weight, offset - weight @ mean, losses, _accuracy(outputs, targets, kind), constant_loss)


def row_losses(outputs: Array, targets: Array, kind: Kind) -> Array:
    if kind == "classes":
        shifted = outputs - outputs.max(1, keepdims=True)
        return np.asarray(np.log(np.exp(shifted).sum(1)) - (shifted * targets).sum(1))
    terms = np.logaddexp(0, outputs) - outputs * targets if kind == "decisions" else (outputs - targets) ** 2
    return np.asarray(terms.mean(1))


def _logits_of(prior: Array, kind: Kind) -> Array:
    if kind == "values":
        return prior
    share = prior.clip(1e-6, 1 - 1e-6)
    return np.asarray(np.log(share if kind == "classes" else share / (1 - share)))


def _accuracy(outputs: Array, targets: Array, kind: Kind) -> float | None:
    if kind == "classes":
        return float(np.mean(outputs.argmax(1) == targets.argmax(1)))
    return float(np.mean((outputs > 0) == (targets > 0.5))) if kind == "decisions" else None
