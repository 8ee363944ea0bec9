"""The gradient exchange between several ranks.

Before each step the ranks share three numbers: their rows, which place a dropout mask in the global batch,
their learning rate, and a checksum of the collectives that they are about to start.
"""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from onward.data.targets import map_arrays
from onward.errors import OnwardError
from onward.frontend.export import before_export
from onward.frontend.inputs import count_rows
from onward.frontend.jit import Jit
from onward.frontend.jit.compiled import Compiled
from onward.frontend.nn.module import state_names
from onward.frontend.state import Parameter
from onward.frontend.trace import TRAINING, Mode
from onward.ir import Array
from onward.ir.inference import DynamicShapeError
from onward.runtime import World
from onward.training.exchange.all_reduce import AllReduce, residual_of
from onward.training.exchange.dist_option import PARTIAL, DistOption
from onward.training.exchange.rank_checks import (
    checksum,
    model_facts,
    optimizer_facts,
    require_same,
    take_from_rank_zero,
)
from onward.training.exchange.replicas import Replicas
from onward.training.exchange.single import Exchange, Outcome, Work
from onward.training.step.batch import NO_BATCH, HostBatch
from onward.training.step.lazy_result import score_of
from onward.training.step.tracer import StepTracer

# What a rank without rows traces on. Two, as one row is a special case for many layers.
_STAND_IN_ROWS = 2
_ACROSS_RANKS = Mode(training=True, across_ranks=True)


class RankOptions(NamedTuple):
    dist_option: DistOption
    sync_batchnorm: bool
    accumulate: int


class _Traffic(NamedTuple):
    """What a program sends."""

    parameters: list[str]
    checksum: int


class RankExchange(Exchange):
    def __init__(
        self, world: World, jit: Jit, tracer: StepTracer, options: RankOptions, *, eager: bool
    ) -> None:
        if options.sync_batchnorm and eager:
            raise OnwardError("BatchNorm can be synchronised only in a compiled step. Leave out --no-graph.")
        if tracer.state.ema and options.dist_option.name == PARTIAL:
            raise OnwardError(f"Under {PARTIAL} each rank has weights of its own. Leave out --ema (`ema=`).")
        super().__init__(world, jit, tracer, eager=eager)
        # Op by op, Python may take each rank down another path, so gradients add up locally until the update.
        self.fuses_update = self.overlaps = not eager
        self._options, self._state, self._model = options, tracer.state, tracer.state.model
        self._traffic: WeakKeyDictionary[Compiled, _Traffic] = WeakKeyDictionary()
        self._replicas = Replicas(
            self._model, world, jit.choice, own_weights=options.dist_option.name == PARTIAL
        )
        require_same(world, self._facts())
        take_from_rank_zero(world, state_names(self._model))
        for _, parameter in self._model.named_parameters() if options.dist_option.is_sparse else ():
            if not parameter.frozen:  # made now, so that a checkpoint finds them
                residual_of(self._state, parameter)
        before_export[self._model] = self._replicas.ready_for_export

    def train(self, work: Work, batch: HostBatch, earlier_rows: int, rate: float) -> Outcome:
        self.mark_diverged()
        rows = count_rows(batch.inputs)
        if self.eager:
            return self._train_eagerly(work, batch, rows, earlier_rows)
        mode = _ACROSS_RANKS._replace(idle=not rows, sync_batchnorm=self._options.sync_batchnorm)
        step, feeds, all_rows = self._agreed_step(work, batch if rows else _stand_in(batch), mode, rows, rate)
        self._place_rows(earlier_rows, all_rows)
        written = step.written if rows or not any(all_rows) else frozenset()
        return Outcome(step.start(feeds), written, sum(all_rows))

    def update(self, work: Work, rate: float, *, has_gradients: bool) -> None:
        self._agreed_step(work, NO_BATCH, _ACROSS_RANKS, int(has_gradients), rate)[0]([])

    def go_op_by_op(self, cause: DynamicShapeError) -> None:
        if self._options.sync_batchnorm:
            raise OnwardError(
                f"BatchNorm can be synchronised only in a compiled step, and there is none: {cause}."
            )
        super().go_op_by_op(cause)
        self.fuses_update = self.overlaps = False

    def after_update(self, number: int) -> None:
        self._replicas.after_update(number)

    def mark_diverged(self) -> None:
        self._replicas.mark_diverged()

    def align(self) -> None:
        self._replicas.align()

    def ready_for_export(self) -> bool:
        return self._replicas.ready_for_export()

    def _train_eagerly(self, work: Work, batch: HostBatch, rows: int, earlier_rows: int) -> Outcome:
        all_rows = [int(count) for (count,) in self.world.share_numbers([rows])]
        self._place_rows(earlier_rows, all_rows)
        earlier_count = float(self._state.count.numpy())
        own = self.run_locally(work, batch, TRAINING) if rows else None
        shares = self.world.share(np.asarray(own.result).tolist() if own else [0, 0])
        sums = np.array([sum(each) for each in zip_longest(*shares, fillvalue=0)])
        self._state.count.variable.write(earlier_count + score_of(sums).count)
        return Outcome(sums, own.written if own else frozenset(), sum(all_rows))

    def _agreed_step(
        self, work: Work, batch: HostBatch, mode: Mode, rows: int, rate: float
    ) -> tuple[Compiled, dict[str, Array], list[int]]:
        """A step whose collectives match those of the other ranks, its feeds, and every rank's rows."""
        step = self._compiled(work, batch, mode, None)
        feeds, traffic = step.checked(batch.arrays), self._traffic[step]
        all_rows, checksums, rates = zip(
            *self.world.share_numbers([rows, traffic.checksum, rate]), strict=True
        )
        if len(set(rates)) > 1:
            require_same(self.world, {"the learning rate": rate})
        if len(set(checksums)) > 1:
            earlier = [name for name, p in self._model.named_parameters() if p in work.summed]
            agreed = self._union(traffic.parameters if rows or not any(all_rows) else earlier)
            step = self._compiled(work, batch, mode, agreed)
            require_same(
                self.world, {f"exchange {i} of this step": text for i, text in enumerate(step.collectives, 1)}
            )
        return step, feeds, [int(count) for count in all_rows]

    def _compiled(
        self, work: Work, batch: HostBatch, mode: Mode, agreed: tuple[Parameter, ...] | None
    ) -> Compiled:
        def compile_() -> Compiled:
            reducer = AllReduce(self._state, self._options.dist_option, self.world.world_size, agreed)
            step = self.compile_checked(
                work.traceable(replace(self.tracer, reducer=reducer), batch), batch, mode
            )
            names = state_names(self._model)
            exchanged = [names[parameter] for parameter in reducer.exchanged]
            self._traffic[step] = _Traffic(exchanged, checksum((exchanged, step.collectives)))
            return step

        return self.jit.cached((work.key, batch.key, mode, agreed), compile_)

    def _union(self, names: list[str]) -> tuple[Parameter, ...]:
        """The parameters that any rank has a gradient for. A rank without one for them adds zeros."""
        mine = dict(self._model.named_parameters())
        require_same(self.world, model_facts(self._model))
        return tuple(dict.fromkeys(mine[name] for theirs in self.world.share(names) for name in theirs))

    def _place_rows(self, earlier_rows: int, all_rows: list[int]) -> None:
        self._state.first_row.variable.write(earlier_rows + sum(all_rows[: self.world.global_rank]))

    def _facts(self) -> dict[str, Any]:
        settings = {
            "accumulate": self._options.accumulate,
            "ema": self._state.ema,
            "the precision": self.tracer.precision.name,
            "the device": self.jit.choice.backend.device.kind,
            "graph mode": not self.eager,
            "the seed": int(self._state.seed.numpy()),
            "the dist option": str(self._options.dist_option),
            "sync_batchnorm": self._options.sync_batchnorm,
        }
        return model_facts(self._model) | optimizer_facts(self.tracer.optimizer) | settings


def _stand_in(batch: HostBatch) -> HostBatch:
    def filled(array: Array) -> Array:
        return (
            array if array.size else np.zeros([size or _STAND_IN_ROWS for size in array.shape], array.dtype)
        )

    inputs = {key: filled(array) for key, array in batch.inputs.items()}
    return HostBatch(inputs, map_arrays(filled, batch.target))
