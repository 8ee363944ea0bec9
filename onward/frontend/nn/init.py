"""Initial weights. The public functions overwrite a parameter and return it, as PyTorch's do."""

import math

import numpy as np

from onward.errors import ShapeError
from onward.frontend.nn.arguments import one_of
from onward.frontend.state import Buffer, Parameter
from onward.ir import Shape

__all__ = ["constant_", "kaiming_normal_", "normal_", "ones_", "uniform_", "xavier_uniform_", "zeros_"]

_generator = np.random.default_rng(0)
# The seed of the next random tensor in `model(x)`. Each draw advances it.
inference_seed = Buffer(np.random.default_rng(0).integers(2**62))


def manual_seed(seed: int) -> None:
    """Decides the initial weights of later layers, and the random tensors outside a trainer."""
    global _generator
    _generator = np.random.default_rng(seed)
    inference_seed.assign(np.random.default_rng(seed).integers(2**62))


def generator() -> np.random.Generator:
    return _generator


def uniform(shape: Shape, fan_in: int) -> Parameter:
    """PyTorch's default for linear and convolution layers: uniform within 1 / sqrt(fan_in) of zero."""
    bound = np.float32(1 / math.sqrt(max(fan_in, 1)))
    return Parameter((2 * _generator.random(shape, np.float32) - 1) * bound)


def constant_(weight: Parameter, val: float) -> Parameter:
    weight.assign(np.full(weight.shape, val, np.float32))
    return weight


def zeros_(weight: Parameter) -> Parameter:
    return constant_(weight, 0)


def ones_(weight: Parameter) -> Parameter:
    return constant_(weight, 1)


def uniform_(weight: Parameter, a: float = 0.0, b: float = 1.0) -> Parameter:
    weight.assign(a + (b - a) * _generator.random(weight.shape, np.float32))
    return weight


def normal_(weight: Parameter, mean: float = 0.0, std: float = 1.0) -> Parameter:
    weight.assign(mean + std * _generator.standard_normal(weight.shape, np.float32))
    return weight


def xavier_uniform_(weight: Parameter, gain: float = 1.0) -> Parameter:
    bound = gain * math.sqrt(6 / sum(_fans(weight).values()))
    return uniform_(weight, -bound, bound)


def kaiming_normal_(
    weight: Parameter, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Parameter:
    fans, gains = _fans(weight), {"linear": 1, "relu": 2, "leaky_relu": 2 / (1 + a * a)}
    variance = gains[one_of("nonlinearity", nonlinearity, gains)] / fans[one_of("mode", mode, fans)]
    return normal_(weight, std=math.sqrt(variance))


def _fans(weight: Parameter) -> dict[str, int]:
    if weight.ndim < 2:
        raise ShapeError(f"{weight!r} has no fan-in and fan-out, which need two axes.")
    taps = math.prod(weight.shape[2:])
    return {"fan_in": weight.shape[1] * taps, "fan_out": weight.shape[0] * taps}
