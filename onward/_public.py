"""The names of the `onward` package."""

from onward.errors import OnwardError as OnwardError, OnwardWarning as OnwardWarning
from onward.frontend import nn as nn, optim as optim
from onward.frontend.export import export as export
from onward.frontend.grad import grad as grad
from onward.frontend.imported.inspection import inspect as inspect
from onward.frontend.imported.model import load as load, tie as tie
from onward.frontend.nn.init import manual_seed as manual_seed
from onward.frontend.pytorch import copy_weights as copy_weights
from onward.frontend.random import (
    bernoulli as bernoulli,
    rand as rand,
    rand_like as rand_like,
    randint as randint,
    randn as randn,
    randn_like as randn_like,
    randperm as randperm,
)
from onward.frontend.tensor import Tensor as Tensor
from onward.frontend.tensor.functions import (
    arange as arange,
    cat as cat,
    einsum as einsum,
    eye as eye,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    stack as stack,
    tensor as tensor,
    where as where,
    zeros as zeros,
    zeros_like as zeros_like,
)
from onward.frontend.weights import load_weights as load_weights, save_weights as save_weights
from onward.training import Trainer as Trainer
from onward.training.callbacks import Callback as Callback
from onward.training.metrics import Metric as Metric

__all__ = [name for name in dir() if not name.startswith("_")]
