"""Results that a GPU may still be computing. The host waits only when somebody looks at them."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onward.ir import Array
from onward.training.score import FIELDS, Score


def score_of(result: Array | Callable[[], Array]) -> Score:
    """Decisions may follow the score."""
    return LateScore(lambda: score_of(result())) if callable(result) else Score(*result[:FIELDS].tolist())


def loss_of(result: Array | Callable[[], Array]) -> float:
    """The mean loss alone, without the cost of a `Score`."""
    if callable(result):
        return cast(float, LateLoss(score_of(result)))
    sums: list[float] = result.tolist()
    return sums[0] / sums[1] if sums[1] else 0.0


class LateScore(Score):
    """A sum waits for its left side alone, so a running total keeps the device one step ahead of the host."""

    def __init__(self, fetch: Callable[[], Score]) -> None:
        vars(self)["fetch"] = fetch

    def __getattr__(self, name: str) -> Any:
        """Reached as long as the fields are not set."""
        if "fetch" in vars(self):
            score = vars(self).pop("fetch")()
            Score.__init__(self, *(getattr(score, field.name) for field in fields(Score)))
        return object.__getattribute__(self, name)

    def __add__(self, other: Score) -> Score:
        return Score.__add__(Score(), self) + other

    def __radd__(self, earlier: Score) -> Score:
        return LateScore(lambda: Score.__add__(earlier, self))


class LateLoss(NDArrayOperatorsMixin):
    """Acts as the float that it will be."""

    def __init__(self, score: Score) -> None:
        self._score = score

    def __float__(self) -> float:
        return self._score.loss

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(out is self for out in options.get("out", ())):  # `loss += 1` makes a new number
            del options["out"]
        return getattr(ufunc, method)(
            *(float(x) if isinstance(x, LateLoss) else x for x in inputs), **options
        )

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))
