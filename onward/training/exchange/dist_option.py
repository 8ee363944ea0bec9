"""The trainer's `dist_option` and `spars` settings."""

import math
from numbers import Real
from typing import NamedTuple

from onward.errors import OnwardError

FP32, FP16, BF16 = "fp32", "fp16", "bf16"
PARTIAL, TOP_K, THRESHOLD = "partialUpdate", "sparseTopK", "sparseThreshold"
DEFAULT_SPARS = 0.05

_NAMES = (FP32, FP16, BF16, PARTIAL, TOP_K, THRESHOLD)
_SPELLINGS = {name.lower(): name for name in _NAMES} | {"plain": FP32, "half": FP16}


class DistOption(NamedTuple):
    name: str
    spars: float

    @property
    def is_sparse(self) -> bool:
        return self.name in (TOP_K, THRESHOLD)

    def __str__(self) -> str:
        return f"{self.name} at {self.spars}" if self.is_sparse else self.name


def find_dist_option(name: str, spars: float) -> DistOption:
    found = _SPELLINGS.get(str(name).lower().replace("-", "").replace("_", ""))
    if found is None:
        raise OnwardError(f"There is no dist option {name!r}. Use one of {', '.join(_NAMES)}.")
    if not isinstance(spars, Real) or not 0 < spars < math.inf:
        raise OnwardError(f"spars must be a finite number above 0, not {spars!r}.")
    if found == TOP_K and spars > 1:
        raise OnwardError(f"With {TOP_K}, spars is the share of entries to send: at most 1, not {spars}.")
    return DistOption(found, float(spars))
