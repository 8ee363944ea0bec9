"""The short way through `Trainer.step`, for a batch like the one before.

A step's kernels push the interpreter out of the caches, so the usual way takes a seventh of a small step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onward.frontend.compiler import Compiled
from onward.ir import Array


class Repeat:
    """For a whole step on the CPU that took one input and a target, both just as they were given."""

    def __init__(self, step: Compiled, x: Array, y: Array, is_current: Callable[[], bool]) -> None:
        self._is_current = is_current
        self._key = x.dtype, x.shape, y.dtype, y.shape
        self._run = step.program.run
        self._feeds = step.host_feeds((x, y))
        (score,) = step.outputs.values()
        self._score = score.host

    def fits(self, x: Any, y: Any) -> bool:
        are_arrays = type(x) is type(y) is np.ndarray
        return are_arrays and self._key == (x.dtype, x.shape, y.dtype, y.shape) and self._is_current()

    def mean_loss(self, x: Array, y: Array) -> float:
        (x_memory, x_checks), (y_memory, y_checks) = self._feeds
        for check in x_checks:
            check(x)
        for check in y_checks:
            check(y)
        x_memory[...], y_memory[...] = x, y
        self._run({})
        total, count = self._score.tolist()
        return total / count if count else 0.0
