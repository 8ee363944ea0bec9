"""How well the best constant prediction does on some targets."""

import numpy as np

from onward.frontend.losses import IGNORED
from onward.frontend.losses.binary import BCELoss
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.frontend.losses.regression import HuberLoss, L1Loss, MSELoss
from onward.ir import Array


def commonest_share(targets: Array, loss: object) -> tuple[float, int]:
    """The accuracy of always predicting the majority class, and the number of labels behind it."""
    if isinstance(loss, BCELoss):
        yes = (targets.reshape(len(targets), -1) > 0.5).mean(0)
        return float(np.maximum(yes, 1 - yes).mean()), targets.size
    _, counts = _count_labels(targets, loss)
    return (counts.max() / counts.sum(), counts.sum()) if len(counts) else (1, 0)


def constant_loss(targets: Array, loss: object) -> float | None:
    """The loss of the best constant prediction, or None for a loss function that has no formula for it."""
    if isinstance(loss, CrossEntropyLoss) and targets.dtype.kind in "iu":
        labels, counts = _count_labels(targets, loss)
        masses = counts if loss.weight is None else counts * np.take(loss.weight, labels)
        return _entropy(masses[None] / max(masses.sum(), 1e-30))
    values = targets.astype(np.float64).reshape(len(targets), -1)
    if isinstance(loss, BCELoss):
        yes, weight = values.mean(0), getattr(loss, "pos_weight", None)
        return _entropy(np.stack([yes if weight is None else yes * np.ravel(weight), 1 - yes], axis=1))
    if isinstance(loss, MSELoss):
        return float(values.var(0).mean())
    if not isinstance(loss, L1Loss | HuberLoss):
        return None
    error = abs(values - np.median(values, 0))
    if isinstance(loss, HuberLoss):
        near = np.minimum(error, loss.delta)
        error = near * (error - near / 2)
    return float(error.mean())


def _count_labels(targets: Array, loss: object) -> tuple[Array, Array]:
    is_soft = targets.dtype.kind == "f" and targets.ndim == 2 and targets.shape[1] > 1
    labels = targets.argmax(1) if is_soft else targets
    return np.unique(labels[labels != getattr(loss, "ignore_index", IGNORED)], return_counts=True)


def _entropy(masses: Array) -> float:
    """The mean entropy of the rows, each weighted by its total mass."""
    shares = masses / np.maximum(masses.sum(1, keepdims=True), 1e-30)
    return float(-(masses * np.log(np.maximum(shares, 1e-30))).sum(1).mean())
