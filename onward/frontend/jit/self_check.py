"""Decides whether a backend's own kernels give the results of standard ops."""

from collections.abc import Mapping

import numpy as np

from onward.backends import Inconclusive
from onward.ir import Array
from onward.ir.types import FLOATS

Results = Mapping[str, Array]

# Errors are Euclidean norms. These two are shares of the expected tensor's norm, and allow for TF32.
_TOLERANCE, _TOLERANCE_WITHOUT_YARDSTICK = 1e-2, 3e-2
_TIMES_YARDSTICK = 3
# A tensor whose exact value is zero, such as the gradient of a bias before BatchNorm, holds only noise.
# That is measured against the largest tensor.
_NOISE = 1e-4


def first_difference(found: Results, expected: Results, yardstick: Results | None = None) -> str | None:
    """`yardstick` is right but for its rounding, which is at least as coarse as that of `found`."""
    wanted = {name: array for name, array in expected.items() if array.dtype in FLOATS}
    sizes = {name: _distance(np.zeros_like(array), array) for name, array in wanted.items()}
    for name, array in wanted.items():
        allowed = _TOLERANCE_WITHOUT_YARDSTICK * sizes[name]
        if yardstick is not None:
            allowed = _TOLERANCE * sizes[name] + _TIMES_YARDSTICK * _distance(yardstick[name], array)
        if (error := _distance(found[name], array)) > allowed + _NOISE * max(sizes.values()):
            share = f"by {error / sizes[name]:.0%}" if sizes[name] and np.isfinite(error) else "entirely"
            return f"its kernels differ from standard ops {share} in {name}"
    for name, array in wanted.items():
        overflows = yardstick is not None and np.isinf(_distance(yardstick[name], array))
        if overflows or (array.size and np.isnan(array).all()):
            raise Inconclusive(f"with standard ops, {name} is not finite")
    return None


def _distance(found: Array, expected: Array) -> float:
    """Over the elements that are expected to be finite. It is infinite if one of those is not."""
    finite = np.isfinite(expected)
    distance = float(np.linalg.norm(found[finite].astype(np.float64) - expected[finite].astype(np.float64)))
    return distance if np.isfinite(distance) else np.inf
