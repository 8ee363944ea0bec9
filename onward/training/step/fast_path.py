"""Finds the program for a batch like the one before, without converting the batch or looking in the cache.

A step's kernels push the interpreter out of the CPU's caches, so the usual lookup takes a seventh of a
small step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onward.frontend.jit.compiled import Compiled
from onward.frontend.nn.module import Module, host_target
from onward.ir import Array
from onward.training.step.batch import HostBatch


class FastPath(NamedTuple):
    """For a step whose inputs were fed just as they were given."""

    model: Module
    step: Compiled
    key: list[Any]
    is_current: Callable[[], bool]

    @classmethod
    def after(
        cls, model: Module, x: Any, batch: HostBatch, step: Compiled, is_current: Callable[[], bool]
    ) -> "FastPath | None":
        """`step` has run on `batch`, whose inputs were made from `x`."""
        arrays, key = _flattened(x, batch.target)
        given, fed = [*map(id, arrays)], [*map(id, batch.arrays)]
        # One array for two inputs would hide that the model takes them in another order.
        is_plain = given == fed and len(set(map(id, batch.inputs.values()))) == len(batch.inputs)
        return cls(model, step, key, is_current) if key and is_plain else None

    def arrays(self, x: Any, y: Any) -> list[Array] | None:
        """The step's feeds, if it can run this batch."""
        arrays, key = _flattened(x, None if y is None else host_target(self.model, y))
        return arrays if key == self.key and self.is_current() else None


def _flattened(x: Any, y: Any) -> tuple[list[Any], list[Any] | None]:
    """The arrays, and what identifies their names and types. That is None unless all are NumPy's."""
    if type(x) is dict:
        arrays, key = [*x.values()], [*x]
    else:
        arrays, key = [*x] if type(x) is tuple else [x], []
    key.append(y is None)
    if y is not None:
        arrays.append(y)
    for array in arrays:
        if type(array) is not np.ndarray:
            return arrays, None
        key += array.dtype, array.shape
    return arrays, key
