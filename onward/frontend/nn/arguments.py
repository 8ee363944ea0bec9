"""Checking the arguments of layers, optimizers and schedules, and the inputs that layers are given."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from onward.errors import OnwardError, ShapeError
from onward.frontend.tensor import Tensor
from onward.ir import Shape

# One number for all spatial axes, or one for each.
Sizes = int | Sequence[int]

_SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def whole(name: str, number: object, least: int = 1) -> int:
    if not isinstance(number, Integral) or int(number) < least:
        raise OnwardError(f"{name} must be a whole number of at least {least}, not {number!r}.")
    return int(number)


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> Shape:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if len(listed) not in (1, rank):
        raise OnwardError(f"{name} must be one number or {rank}, not {sizes!r}.")
    return tuple(whole(name, size, least) for size in listed * (rank // len(listed)))


def one_of(name: str, choice: str, choices: Collection[str]) -> str:
    if choice not in choices:
        raise OnwardError(f"{name} must be one of {', '.join(map(repr, choices))}, not {choice!r}.")
    return choice


def require_maps(x: Tensor, rank: int, channels: int | None = None) -> None:
    """`x` must be a batch of floating-point feature maps with `rank` spatial axes."""
    if x.ndim != rank + 2 or channels not in (None, x.shape[1]) or not x.value.is_float:
        wanted = f"[batch, {channels or 'channels'}, {_SPATIAL_AXES[rank]}]"
        raise ShapeError(f"The input is {x.value.type}, but must be floats of shape {wanted}.")


def in_range(name: str, value: Any, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "a finite number that is not negative" if below == math.inf else f"from 0 to below {below}"
        raise OnwardError(f"{name} must be {limit}, not {value!r}.")
    return float(value)
