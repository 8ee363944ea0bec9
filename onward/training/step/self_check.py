"""Holds a step's loss and gradients on a backend's own kernels against those of standard ops."""

from dataclasses import replace

from onward.backends import BackendChoice
from onward.errors import OutOfMemoryError
from onward.frontend.inputs import count_rows
from onward.frontend.jit import Jit
from onward.frontend.jit.self_check import Results, first_difference
from onward.frontend.trace import Mode
from onward.ir.types import BFLOAT16, FLOAT32, DType
from onward.training.step.batch import HostBatch
from onward.training.step.tracer import StepTracer


def compare_step(jit: Jit, tracer: StepTracer, batch: HostBatch, mode: Mode) -> str | None:
    """Says what differs, if anything does. It changes no state, and needs no other rank."""
    if not batch.inputs or mode.idle:
        return None

    def results(choice: BackendChoice, precision: DType) -> Results:
        traced = replace(tracer, choice=choice, precision=precision)
        compiled = jit.on(choice).compile(
            lambda trace: traced.loss_and_gradients(trace, batch), Mode(mode.training)
        )
        found: Results = compiled(batch.arrays)
        return found

    standard, low = (
        jit.choice.with_standard_ops(),
        BFLOAT16 if tracer.precision == FLOAT32 else tracer.precision,
    )
    try:
        expected = results(standard, FLOAT32)
        # A deep network magnifies rounding errors, so standard ops in 16 bits show how large those may be.
        rounded = results(standard, low) if mode.training else None
    except OutOfMemoryError:  # standard ops need far more
        if (rows := count_rows(batch.inputs)) < 2:
            raise
        return compare_step(jit, tracer, batch.head(rows // 2), mode)
    return first_difference(results(jit.choice, tracer.precision), expected, rounded)
