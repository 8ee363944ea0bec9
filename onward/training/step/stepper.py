"""Takes training steps: the one path behind `Trainer.step`, `fit` and the commands."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from onward.frontend.jit import Jit
from onward.frontend.optim.optimizer import rate_after
from onward.frontend.state import Buffer, Parameter
from onward.frontend.tensor import Tensor
from onward.frontend.trace import INFERENCE, Trace
from onward.ir import Array
from onward.ir.inference import DynamicShapeError
from onward.runtime import exclusive, exclusively
from onward.training.exchange.single import Exchange, Work
from onward.training.score import Score
from onward.training.step.average import averaged
from onward.training.step.batch import HostBatch
from onward.training.step.fast_path import FastPath, fast_path
from onward.training.step.lazy_result import score_of
from onward.training.step.tracer import StepTracer, Sums, packed

_Result = TypeVar("_Result")


class Stepper:
    def __init__(self, exchange: Exchange, accumulate: int) -> None:
        self.exchange, self.accumulate = exchange, accumulate
        self.world, self.tracer = exchange.world, exchange.tracer
        self.jit: Jit = exchange.jit
        self.state, self.loss, self.optimizer = self.tracer.state, self.tracer.loss, self.tracer.optimizer
        self.model = self.state.model
        self.epochs = self.updates = 0
        # Since the last update:
        self.pending_batches = self._pending_rows = 0
        self._summed: frozenset[Parameter] = frozenset()
        self._rate: float | None = None
        # By whether the step also counts correct answers.
        self._fast_paths: list[FastPath | None] = [None, None]

    @property
    def eager(self) -> bool:
        return self.exchange.eager

    def train(self, x: Any, y: Any) -> Score:
        """One batch, and the update if it is due. The score is that of all ranks."""
        return self.step(x, y, self._read_training, accuracy=True)

    def step(self, x: Any, y: Any, read: Callable[[Any], _Result], *, accuracy: bool) -> _Result:
        """`read` gets the packed score, before the next step can overwrite it."""
        with exclusive():
            self.set_rate()
            fast = self._fast_paths[accuracy]
            if fast is None or (result := fast(x, y)) is None:
                return read(self._train(x, y, accuracy=accuracy))
            self.updates += 1
            return read(result)

    @exclusively
    def score(self, x: Any, y: Any, read: Callable[[Any], Score] = score_of) -> Score:
        """Loss and accuracy of one batch in inference mode, on this rank."""
        work = _work(StepTracer.forward, accuracy=True)
        result = self.exchange.run_locally(work, HostBatch.of(self.model, x, y), INFERENCE).result
        return self.read_score(result, read)

    def read_score(self, result: Any, read: Callable[[Any], Score], *, training: bool = False) -> Score:
        """`read` gets the packed score without the named terms of the loss, which end it."""
        if not (names := self.state.loss_terms.get(training)):
            return read(result)
        sums, start = result() if callable(result) else result, -2 * len(names)
        terms = dict(zip(names, sums[start:].reshape(-1, 2).tolist(), strict=True))
        return replace(read(sums[:start]), term_sums=terms)

    def measure_gradient_norm(self) -> None:
        if self.state.gradient_norm is None:
            self.state.gradient_norm = Buffer(np.array(0, np.float32))
            self.jit.cache.clear()

    def averaged(self) -> AbstractContextManager[None]:
        return averaged(self.state.slots if self.state.ema else {})

    @exclusively
    def observe(self, batch: HostBatch, observer: Callable[..., Any]) -> Any:
        """Like `score`, but gives the packed score together with what `observer` takes for metrics."""
        work = Work(observer, partial(StepTracer.observed, observer=observer), is_packed=False)
        return self.exchange.run_locally(work, batch, INFERENCE).result

    @exclusively
    def flush(self) -> None:
        """Applies the gradients that have accumulated. Across ranks, all then hold the same model."""
        self._apply_accumulated()
        self.exchange.align()

    def rewind(self, updates: int) -> None:
        """Drops what has accumulated, and sets the host's counters for state after so many updates."""
        for total in (*self.state.gradient_sums.values(), self.state.count):
            total.variable.write(0)
        self.updates, self._rate = updates, None
        self.exchange.mark_diverged()
        self.pending_batches, self._pending_rows, self._summed = 0, 0, frozenset()

    def set_rate(self) -> None:
        if (rate := rate_after(self.optimizer, self.updates)) != self._rate:
            self.state.learning_rate.variable.write(rate)
            self._rate = rate

    def _read_training(self, result: Any) -> Score:
        return self.read_score(result, score_of, training=True)

    def _train(self, x: Any, y: Any, *, accuracy: bool) -> Array | Callable[[], Array]:
        batch, work = HostBatch.of(self.model, x, y), self._next_work(accuracy=accuracy)
        try:
            outcome = self.exchange.train(work, batch, self._pending_rows, self._rate or 0)
        except DynamicShapeError as error:
            if self.exchange.eager:
                raise
            self.exchange.go_op_by_op(error)  # on all ranks, which then need other work
            return self._train(x, y, accuracy=accuracy)
        self.pending_batches += 1
        if work.updates:
            if outcome.repeatable:
                self._fast_paths[accuracy] = fast_path(
                    self.model, (x, y), batch, outcome.repeatable, self.jit.cache.watcher()
                )
            self._count_update()
        else:
            self._pending_rows += outcome.rows
            self._summed |= {p for p, total in self.state.gradient_sums.items() if total in outcome.written}
            if self.pending_batches == self.accumulate:
                self._apply_accumulated()
        return outcome.result

    def _next_work(self, *, accuracy: bool) -> Work:
        if self.accumulate == 1 and self.exchange.fuses_update:
            return _work(StepTracer.whole, accuracy=accuracy)._replace(updates=True)
        if self.pending_batches + 1 == self.accumulate and self.exchange.overlaps:
            last = _work(StepTracer.accumulate_and_update, accuracy=accuracy, summed=self._summed)
            return last._replace(updates=True, summed=self._summed)
        return _work(StepTracer.accumulate, accuracy=accuracy)

    def _apply_accumulated(self) -> None:
        def update(tracer: StepTracer, trace: Trace, _: HostBatch) -> None:
            tracer.apply_accumulated(trace, [p for p in self.state.gradient_sums if p in self._summed])

        if self.pending_batches:
            self.set_rate()
            self.exchange.update(
                Work(self._summed, update), self._rate or 0, has_gradients=bool(self._summed)
            )
            self._count_update()

    def _count_update(self) -> None:
        self.exchange.after_update(self.updates)
        self.updates += 1
        self.pending_batches, self._pending_rows, self._summed = 0, 0, frozenset()


def _work(part: Callable[..., Sums], **options: Hashable) -> Work:
    return Work((part, *options.values()), lambda *traced: Tensor(packed(part(*traced, **options))))
