"""A linear probe: ridge regression on features, tuned by its leave-one-out predictions."""

from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from onward.ir import Array

# The targets are one of several classes, a yes or a no for each output, or plain numbers.
Kind = Literal["classes", "decisions", "values"]

_PENALTIES = np.logspace(-3, 2, 11)  # relative to the mean eigenvalue of the features' Gram matrix
_TEMPERATURES = np.logspace(-1, 1.6, 14)
_USUAL_TEMPERATURE = 5.0
_MIN_GAIN, _MAX_SMOOTHING = 0.02, 0.1


class LinearFit(NamedTuple):
    weight: Array  # [outputs, features]
    bias: Array
    losses: Array  # the leave-one-out loss of each row
    accuracy: float | None  # also leave-one-out
    constant_loss: float  # of the best answer that ignores the features
    beats_constant: bool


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

    def left_out(penalty: float) -> Array:
        kept = s * s / (s * s + penalty)
        leverage = (u * u) @ kept + 1 / len(u)
        answers = centred - (centred - u @ (kept[:, None] * projected)) / (1 - leverage + 1e-12)[:, None]
        # Leaving a row out makes its class rarer. Scaled into logits, that would swamp a fit to few rows.
        return np.asarray(answers if kind == "values" else answers + centred / (len(u) - 1))

    def losses_of(answers: Array, factor: float, wanted: Array = targets) -> Array:
        return row_losses(factor * answers + offset, wanted, kind)

    # Smooth the labels as Platt scaling does, or a fit without mistakes would be overconfident.
    choices = targets.shape[1] if kind == "classes" else 2
    smoothing = 0 if kind == "values" else min(choices / (len(u) + choices), _MAX_SMOOTHING)
    smoothed = (1 - smoothing) * targets + smoothing * prior

    unit, factors = np.mean(s * s) + 1e-12, (1.0,) if kind == "values" else _TEMPERATURES
    answers = {penalty: left_out(penalty) for penalty in _PENALTIES * unit}
    penalty, factor = min(
        product(answers, factors), key=lambda t: losses_of(answers[t[0]], t[1], smoothed).mean()
    )
    losses, constant_loss = losses_of(answers[penalty], factor), losses_of(0 * centred, 0).mean()
    accuracy = _accuracy(factor * answers[penalty] + offset, targets, kind)
    beats_constant = bool(losses.mean() < (1 - _MIN_GAIN) * constant_loss)
    if not beats_constant:  # on too few rows the search ends at a layer of zeros, so use typical values
        penalty, factor = unit, 1.0 if kind == "values" else _USUAL_TEMPERATURE
    weight = factor * ((s / (s * s + penalty))[:, None] * projected).T @ vt / scale
    return LinearFit(weight, offset - weight @ mean, losses, accuracy, constant_loss, beats_constant)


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
