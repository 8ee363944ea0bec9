"""Random tensors. In a trainer's step they depend only on the seed, the update and the row, as dropout does.

Elsewhere they follow `manual_seed`, but in an exported file the runtime draws them.
"""

import math
from collections.abc import Sequence

import numpy as np
from ml_dtypes import finfo
from numpy.typing import DTypeLike

from onward.errors import OnwardError, ShapeError
from onward.frontend.nn.init import generator, inference_seed
from onward.frontend.tensor import Tensor
from onward.frontend.tensor.base import integers
from onward.frontend.tensor.functions import zeros
from onward.frontend.tensor.promotion import as_dtype
from onward.frontend.trace import Trace, active_trace
from onward.ir import Shape, constant, op
from onward.ir.ops.random_mask import RandomKey, random_bits
from onward.ir.types import FLOAT32, FLOATS, INT64

_BITS = 24  # that a float32 holds exactly


def rand(*size: int | Sequence[int], dtype: DTypeLike = FLOAT32) -> Tensor:
    """Uniform in [0, 1)."""
    # Cut to the dtype's precision, since rounding could reach 1.
    levels: int = 2 ** min(finfo(_float(dtype)).nmant + 1, _BITS)  # type: ignore[no-untyped-call]
    cut: Tensor = (_uniform(integers(size)) * levels).floor() / levels
    return cut.to(dtype)


def randn(*size: int | Sequence[int], dtype: DTypeLike = FLOAT32) -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    radius = (-2 * (1 - rand(*size)).log()).sqrt()
    return (radius * (2 * math.pi * rand(*size)).cos()).to(_float(dtype))


def rand_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    return rand(x.shape, dtype=x.dtype if dtype is None else dtype)


def randn_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    return randn(x.shape, dtype=x.dtype if dtype is None else dtype)


def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DTypeLike = INT64,
) -> Tensor:
    """Whole numbers from `low` up to, but without, `high`. `randint(high, size)` starts at 0."""
    if high is None or isinstance(high, Sequence):
        size = size if high is None else high
        low, high = 0, low
    low, high = integers([low, high])
    if size is None or not 0 < high - low <= 2**32:
        raise ShapeError(f"randint takes a size and 1 to 2**32 values, not {size} and {low} to {high}.")
    # With 48 bits, the remainder favours no value noticeably.
    upper, lower = ((rand(size) * 2**_BITS).long() for _ in range(2))
    drawn: Tensor = (upper * 2**_BITS + lower) % (high - low) + low
    return drawn.to(dtype)


def randperm(n: int) -> Tensor:
    return rand(n).argsort()


def bernoulli(p: Tensor) -> Tensor:
    """1 with the probability `p`, and otherwise 0."""
    return (rand(p.shape) < p).to(p.dtype)


def _uniform(shape: Shape) -> Tensor:
    empty, trace = zeros(shape), active_trace()
    if trace is None:
        return Tensor(constant(generator().random(shape, np.float32)))
    if trace.exporting:  # a plain file has no state
        return Tensor(op.RandomUniformLike(empty.value)).clamp(max=1 - 2**-_BITS)
    whole = random_bits(_next_key(trace), shape).astype(INT64) + 2**31
    return Tensor((whole / 2 ** (32 - _BITS)).astype(FLOAT32) * 2**-_BITS)


def _next_key(trace: Trace) -> RandomKey:
    if trace.random_state is not None:
        return trace.random_key()
    if trace.training:
        raise OnwardError("An optimizer cannot draw random numbers. Add the noise in `forward` or the loss.")
    seed, zero = trace.read(inference_seed), constant(0, INT64)
    trace.write(inference_seed, seed + 1)
    return RandomKey(seed, update=zero, first_row=zero, site=0, rows=1)


def _float(dtype: DTypeLike) -> np.dtype[np.generic]:
    if (found := as_dtype(dtype)) not in FLOATS:
        raise ShapeError(f"These random numbers are floats, not {found}. For whole ones, use `randint`.")
    return found
