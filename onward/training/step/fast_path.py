"""Runs a batch like the one before, without converting it or looking in the cache.

A step's kernels push the interpreter out of the CPU's caches, so every call in Python counts: the usual way
takes a seventh of a small step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onward.frontend.imported.model import ImportedModel
from onward.frontend.inputs import is_flag
from onward.frontend.jit.compiled import Compiled
from onward.frontend.nn.module import Module, host_target
from onward.ir import Array
from onward.training.step.batch import HostBatch, has_several

# Takes `x` and `y`, and gives the step's result, or None if it is not the step for this batch.
FastPath = Callable[[Any, Any], Array | Callable[[], Array] | None]


def fast_path(
    model: Module, given: tuple[Any, Any], batch: HostBatch, step: Compiled, is_current: Callable[[], bool]
) -> FastPath | None:
    """`step` has run on `batch`. There is a fast path if its inputs were fed just as they were `given`."""
    x, y = given
    form, names = type(x), [*x] if type(x) is dict else None
    inputs = [*x.values()] if form is dict else [*x] if form is tuple else [x]
    # One array for two inputs would hide that the model takes them in another order.
    if [*map(id, inputs)] != [*map(id, batch.inputs.values())] or len({*map(id, inputs)}) < len(inputs):
        return None
    if any(map(is_flag, batch.inputs.values())):  # its value is compiled in
        return None
    if has_several(y):
        return None
    maps_target = batch.target is not y or (isinstance(model, ImportedModel) and model.classes is not None)
    has_target, types = y is not None, [(array.dtype, array.shape) for array in batch.arrays]
    checks, run = step.checks, step.runner()

    def run_if_alike(x: Any, y: Any) -> Array | Callable[[], Array] | None:
        if type(x) is not form or (y is not None) != has_target or (names and [*x] != names):
            return None
        arrays = [*x.values()] if names else [*x] if form is tuple else [x]
        if has_target:
            if type(y) is not np.ndarray and has_several(y):
                return None
            arrays.append(host_target(model, y) if maps_target else y)
        if [type(a) is np.ndarray and (a.dtype, a.shape) for a in arrays] != types or not is_current():
            return None
        for position, check in checks:
            check(arrays[position])
        return run(arrays)

    return run_if_alike
