"""Activations, as functions and as layers. Layers accept PyTorch's `inplace`, which changes nothing."""

import numpy as np

from onward.errors import ShapeError
from onward.frontend.nn.arguments import one_of, whole
from onward.frontend.nn.module import Module
from onward.frontend.state import Parameter
from onward.frontend.tensor import Tensor
from onward.ir import op


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return Tensor(op.LeakyRelu(x.value, alpha=float(negative_slope)))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return Tensor(op.Elu(x.value, alpha=float(alpha)))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return Tensor(op.Gelu(x.value, approximate=one_of("approximate", approximate, ("none", "tanh"))))


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    return Tensor(op.Softplus(x.value) if beta == 1 else op.Softplus(x.value * beta) / beta)


class _Plain(Module):
    def __init__(self, inplace: bool = False) -> None:
        """An activation without settings."""


class ReLU(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class ReLU6(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(0, 6)


class SiLU(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return silu(x)


class Mish(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return Tensor(op.Mish(x.value))


class Hardsigmoid(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return Tensor(op.HardSigmoid(x.value, alpha=1 / 6))


class Hardswish(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        return Tensor(op.HardSwish(x.value))


class Sigmoid(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter(np.full(whole("num_parameters", num_parameters), float(init)))

    def forward(self, x: Tensor) -> Tensor:
        (slopes,) = self.weight.shape
        if slopes > 1 and x.shape[1:2] != (slopes,):
            raise ShapeError(f"The input is {x.value.type}, but its second axis must be {slopes}.")
        return Tensor(op.PRelu(x.value, self.weight.value.reshape((slopes, *(1,) * (x.ndim - 2)))))


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return elu(x, self.alpha)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class Softplus(Module):
    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def forward(self, x: Tensor) -> Tensor:
        return softplus(x, self.beta)


class Softmax(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)


class LogSoftmax(Softmax):
    def forward(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.dim)
