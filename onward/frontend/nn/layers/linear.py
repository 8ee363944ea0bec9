"""Dense layers."""

import math

from onward.errors import ShapeError
from onward.frontend.nn import init
from onward.frontend.nn.arguments import whole
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import op


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise ShapeError(
            f"The weight is {weight!r} and the bias {bias!r}, not a matrix and one of its columns."
        )
    outputs, features = weight.shape
    if x.shape[-1:] != (features,):
        raise ShapeError(f"The input is {x.value.type}, but its last axis must be {features}.")
    if x.dtype != weight.dtype:
        raise ShapeError(
            f"The input is {x.value.type}, but the weight holds {weight.dtype}. Convert with `.to`."
        )
    rows = x.value.reshape((math.prod(x.shape[:-1]), features))
    y = op.Gemm(rows, weight.value, None if bias is None else bias.value, transB=1)
    return Tensor(y.reshape((*x.shape[:-1], outputs)))


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        self.weight = init.uniform((out_features, in_features), in_features)
        self.bias = init.uniform((out_features,), in_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
