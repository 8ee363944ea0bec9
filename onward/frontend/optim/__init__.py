"""Optimizers, with PyTorch's formulas, and learning-rate schedules. An optimizer is traced into the step."""

from onward.frontend.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from onward.frontend.optim.fine_tune import FineTune
from onward.frontend.optim.optimizer import Optimizer
from onward.frontend.optim.schedules import CosineDecay, ExponentialDecay, StepDecay, Warmup

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "FineTune",
    "Optimizer",
    "RMSprop",
    "StepDecay",
    "Warmup",
]
