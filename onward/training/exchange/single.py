"""The gradient exchange of a single process, which has nothing to exchange."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from onward.errors import warn
from onward.frontend.jit import Jit, Traceable
from onward.frontend.jit.compiled import Compiled
from onward.frontend.state import Parameter
from onward.frontend.trace import TRAINING, Mode, State, Trace
from onward.ir import Array
from onward.ir.inference import DynamicShapeError
from onward.runtime import World
from onward.training.step.batch import NO_BATCH, HostBatch
from onward.training.step.self_check import compare_step
from onward.training.step.tracer import StepTracer


class Work(NamedTuple):
    """A part of a step: how to trace it, and its key among the compiled programs."""

    key: Hashable
    function: Callable[[StepTracer, Trace, HostBatch], Any]
    updates: bool = False  # whether it ends with the update
    summed: frozenset[Parameter] = frozenset()  # those whose earlier gradients it applies
    is_packed: bool = True  # whether its result is one vector, or else any structure of tensors

    def traceable(self, tracer: StepTracer, batch: HostBatch) -> Callable[[Trace], Any]:
        return lambda trace: self.function(tracer, trace, batch)


class Outcome(NamedTuple):
    result: Array | Callable[[], Array]  # a packed score, or on a GPU a way to wait for it
    written: frozenset[State]
    rows: int  # of all ranks
    repeatable: Compiled | None = None  # the program, if the next such batch needs nothing but a run of it


class Exchange:
    """Runs the parts of a step. A subclass keeps several ranks in step."""

    fuses_update = True  # whether one program can hold the backward pass and the update
    overlaps = False  # whether that pays for the last of several accumulated batches too

    def __init__(self, world: World, jit: Jit, tracer: StepTracer, *, eager: bool) -> None:
        self.world, self.jit, self.tracer, self.eager = world, jit, tracer, eager

    def train(self, work: Work, batch: HostBatch, earlier_rows: int, rate: float) -> Outcome:
        """`earlier_rows` counts the rows since the last update, which place a dropout mask."""
        self.tracer.state.first_row.variable.write(earlier_rows)
        return self.run_locally(work, batch, TRAINING)

    def update(self, work: Work, rate: float, *, has_gradients: bool) -> None:
        """Applies accumulated gradients."""
        self.jit.compiled(work.key, work.traceable(self.tracer, NO_BATCH), TRAINING)([])

    def run_locally(self, work: Work, batch: HostBatch, mode: Mode) -> Outcome:
        batch.require_rows()
        function, arrays = work.traceable(self.tracer, batch), batch.arrays
        rows = next((len(array) for array in arrays if array.ndim), 1)
        if self.eager:
            return Outcome(*self.jit.run_eagerly(function, arrays, mode), rows)
        try:
            step = self.jit.cached(
                (work.key, batch.key), partial(self.compile_checked, function, batch, mode)
            )
        except DynamicShapeError as error:
            self.go_op_by_op(error)
            return self.run_locally(work, batch, mode)
        result = step.start(step.checked(arrays)) if work.is_packed else step(arrays)
        return Outcome(result, step.written, rows, step)

    def go_op_by_op(self, cause: DynamicShapeError) -> None:
        warn(f"The model runs op by op, which is slower, because of {cause}.")
        self.eager = True

    def compile_checked(self, function: Traceable, batch: HostBatch, mode: Mode) -> Compiled:
        """Where the backend has to prove itself, it does so on this batch."""
        return self.jit.compile_checked(
            function, mode, partial(compare_step, self.jit, self.tracer, batch, mode)
        )

    def after_update(self, number: int) -> None:
        """`number` counts the updates before this one."""

    def mark_diverged(self) -> None:
        """Notes that the ranks' models may differ."""

    def align(self) -> None:
        """Afterwards all ranks hold one model."""

    def ready_for_export(self) -> bool:
        """Whether this rank writes the file."""
        return True
