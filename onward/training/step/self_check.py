"""Holds a step's loss and gradients on a backend's own kernels against those of standard ops."""

import gc
from copy import copy
from dataclasses import replace

import numpy as np

from onward.backends import BackendChoice
from onward.errors import OutOfMemoryError
from onward.frontend.inputs import count_rows
from onward.frontend.jit import Jit
from onward.frontend.jit.compiled import Compiled
from onward.frontend.jit.self_check import Results, first_difference
from onward.frontend.trace import Mode
from onward.ir.types import BFLOAT16, FLOAT32, DType
from onward.training.step.batch import HostBatch
from onward.training.step.loss_scale import LossScale
from onward.training.step.tracer import StepTracer

_SCALE_STEP, _SMALLEST_SCALE = 8, 2.0**-10


def compare_step(jit: Jit, tracer: StepTracer, batch: HostBatch, mode: Mode) -> str | None:
    """Says what differs, if anything does. It changes no state, and needs no other rank."""
    if not batch.inputs or mode.idle:
        return None
    try:
        return _compare(jit, tracer, batch, mode)
    except OutOfMemoryError:  # standard ops need far more
        if (rows := count_rows(batch.inputs)) < 2:
            raise
    gc.collect()  # only here, since the error holds the program that has filled the memory
    return compare_step(jit, tracer, batch.head(rows // 2), mode)


def _compare(jit: Jit, tracer: StepTracer, batch: HostBatch, mode: Mode) -> str | None:
    state, standard = copy(tracer.state), jit.choice.with_standard_ops()
    state.loss_scale = state.loss_scale and LossScale()

    def compiled(choice: BackendChoice, precision: DType) -> Compiled:
        traced = replace(tracer, state=state, choice=choice, precision=precision)
        return jit.on(choice).compile(
            lambda trace: traced.loss_and_gradients(trace, batch), Mode(mode.training)
        )

    expected, rounded = compiled(standard, FLOAT32)(batch.arrays), None
    if mode.training:
        # A deep network magnifies rounding errors, so standard ops in 16 bits show how large those may be.
        low = BFLOAT16 if tracer.precision == FLOAT32 else tracer.precision
        rounded = _without_overflow(compiled(standard, low), batch, state.loss_scale)
    return first_difference(compiled(jit.choice, tracer.precision)(batch.arrays), expected, rounded)


def _without_overflow(step: Compiled, batch: HostBatch, loss_scale: LossScale | None) -> Results:
    """Deep networks overflow at the first loss scale. This leaves one that has room to spare."""
    results: Results = step(batch.arrays)
    while loss_scale and (factor := loss_scale.factor.numpy()) > _SMALLEST_SCALE:
        was_finite = all(np.isfinite(array).all() for array in results.values())
        loss_scale.factor.variable.write(factor / _SCALE_STEP)
        results = step(batch.arrays)
        if was_finite:
            break
    return results
