"""Joins what the ranks' models may differ in: running statistics, and the weights under partialUpdate."""

import weakref
from collections.abc import Sequence
from typing import Any

from onward.backends import BackendChoice
from onward.frontend.inference import jit_for
from onward.frontend.nn.module import Module, state_names
from onward.frontend.state import Buffer, Parameter
from onward.frontend.trace import Mode, Trace
from onward.ir import TensorType
from onward.passes import buckets
from onward.runtime import World
from onward.training.exchange.rank_checks import take_from_rank_zero


class Replicas:
    def __init__(self, model: Module, world: World, choice: BackendChoice, *, own_weights: bool) -> None:
        # An export finds this object through the model, also when the trainer is gone.
        self._model: Any = weakref.proxy(model)
        self._world, self._jit, self._own_weights = world, jit_for(model, choice), own_weights
        self._weights_differ = self._statistics_differ = False

    def mark_diverged(self) -> None:
        self._weights_differ, self._statistics_differ = self._own_weights, True

    def after_update(self, number: int) -> None:
        """Under partialUpdate, each update averages one bucket of weights."""
        self.mark_diverged()
        if self._own_weights and (planned := self._buckets()):
            self._average(planned[number % len(planned)])

    def align(self) -> None:
        """Afterwards all ranks hold one model. The statistics are rank 0's: `fit` always gives it rows."""
        self._average_weights()
        if self._statistics_differ:
            states = state_names(self._model)
            take_from_rank_zero(self._world, (s for s in states if isinstance(s, Buffer) and not s.frozen))
            self._statistics_differ = False

    def ready_for_export(self) -> bool:
        """Whether this rank writes the file. Only weights that differ need the other ranks."""
        self._average_weights()
        return self._world.global_rank == 0

    def _average_weights(self) -> None:
        if self._weights_differ:
            for bucket in self._buckets():
                self._average(bucket)
            self._weights_differ = False

    def _buckets(self) -> list[list[Parameter]]:
        states = reversed(state_names(self._model))
        return buckets.plan_buckets(
            {s: TensorType(s.dtype, s.shape) for s in states if isinstance(s, Parameter) and not s.frozen}
        )

    def _average(self, bucket: Sequence[Parameter]) -> None:
        def average(trace: Trace) -> None:
            sums = buckets.dense_sums([parameter.value for parameter in bucket])
            for parameter, total in zip(bucket, sums, strict=True):
                trace.write(parameter, total / self._world.world_size)

        self._jit.compiled(tuple(map(id, bucket)), average, Mode(training=True, across_ranks=True))([])
