"""Optimizers, with PyTorch's formulas, and learning-rate schedules. An optimizer is traced into the step."""

from onward.frontend.optim.adagrad import Adagrad
from onward.frontend.optim.adam import Adam, AdamW
from onward.frontend.optim.fine_tune import FineTune
from onward.frontend.optim.optimizer import Optimizer
from onward.frontend.optim.rmsprop import RMSprop
from onward.frontend.optim.schedules import CosineDecay, ExponentialDecay, StepDecay, Warmup
from onward.frontend.optim.sgd import SGD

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
