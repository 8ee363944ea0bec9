"""The trainer: compiles a step for each batch shape, and runs it."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from onward.errors import DataError, OnwardError
from onward.frontend.cache import CompiledCache
from onward.frontend.compiler import Compiled
from onward.frontend.eager import EagerTrace, Kernels
from onward.frontend.inputs import Inputs, inputs_of, types_of
from onward.frontend.losses import Loss, find_loss
from onward.frontend.nn.module import Module
from onward.frontend.optim import Optimizer
from onward.frontend.state import Parameter
from onward.frontend.tensor.pytorch import is_from_torch
from onward.frontend.trace import Trace, unused_name
from onward.ir import Array, Value, type_of
from onward.passes import MemoryPlan
from onward.runtime import (
    count_threads,
    current_world,
    exclusive,
    exclusively,
    explaining_out_of_memory,
    find_device,
)
from onward.training.dist_option import DEFAULT_SPARS, FP32, find_dist_option
from onward.training.evaluation import evaluate
from onward.training.fit import fit
from onward.training.late import loss_of, score_of
from onward.training.plan import Plan
from onward.training.portable import export_step
from onward.training.precision import find_precision
from onward.training.progress import Metrics
from onward.training.ranks import Ranks
from onward.training.repeat import Repeat
from onward.training.score import Score
from onward.training.state import TrainingState
from onward.training.step import BatchTypes, StepTracer, packed
from onward.training.target import TargetChoice

_Part = Callable[..., dict[str, Value]]
_Read = Callable[[Any], Score]


class _Step(NamedTuple):
    run: Compiled
    summed: frozenset[Parameter]  # those whose gradient sums it adds to


class Trainer:
    def __init__(
        self,
        model: Module,
        loss: str | Loss,
        optimizer: Optimizer,
        *,
        accumulate: int = 1,
        precision: str = "fp32",
        graph: bool = True,
        device: str = "auto",
        target: str | None = None,
        threads: int | None = None,
        seed: int = 0,
        sequential: bool = False,
        recompute: bool = False,
        dist_option: str = FP32,
        spars: float = DEFAULT_SPARS,
        sync_batchnorm: bool = False,
    ) -> None:
        if not isinstance(model, Module):
            raise OnwardError(
                f"The model is a {_kind(model)}. Pass an `onward.nn.Module`, or `onward.load` an ONNX file."
            )
        if not isinstance(optimizer, Optimizer):
            raise OnwardError(f"The optimizer is a {_kind(optimizer)}. Pass one from `onward.optim`.")
        if accumulate < 1:
            raise OnwardError(f"accumulate must be at least 1, not {accumulate}.")
        self._accumulate = accumulate
        self._world = world = current_world()
        if not graph and str(device).lower().startswith("cuda"):
            raise OnwardError("Op by op, a step runs on the CPU only. Leave out --no-graph (`graph=False`).")
        device = "cpu" if not graph and str(device).lower() == "auto" else device
        self._device = find_device(device, world.local_rank, world.local_size)
        self._threads = count_threads(threads, world.cores)
        self._memory = MemoryPlan(sequential, recompute)
        self._kernels = None if graph else Kernels(self._threads)
        is_bf16 = str(precision).lower() == "bf16"
        self._target = TargetChoice(target, self._device, self._threads, graph=graph, is_bf16=is_bf16)
        mixed = find_precision(precision, self._target.target)
        self._state = TrainingState(model, seed, scales_loss=mixed.scales_loss)
        self._tracer = tracer = StepTracer(self._state, find_loss(loss), optimizer, mixed)
        self._fingerprint = lambda: model._fingerprint(tracer.loss, vars(tracer.optimizer).get("_revision"))
        self._steps: CompiledCache[_Step] = CompiledCache(self._fingerprint)
        self._repeat: Repeat | None = None
        self._epochs = 0
        self._updates = 0
        self._rate: float | None = None
        # Since the last update:
        self._batches = 0
        self._rows = 0
        self._summed: frozenset[Parameter] = frozenset()
        option = find_dist_option(dist_option, spars)
        self._ranks = Ranks(self, option, sync_batchnorm=sync_batchnorm) if world.world_size > 1 else None

    @property
    def global_rank(self) -> int:
        return self._world.global_rank

    @property
    def local_rank(self) -> int:
        """The rank among those on this host."""
        return self._world.local_rank

    @property
    def world_size(self) -> int:
        return self._world.world_size

    @property
    def model(self) -> Module:
        return self._state.model

    @property
    def optimizer(self) -> Optimizer:
        return self._tracer.optimizer

    def step(self, x: Any, y: Any = None) -> float:
        """Trains on one batch and returns its mean loss. `x` is an array, a tuple or a dict by input name."""
        with exclusive():
            if self._repeat is None or not self._repeat.fits(x, y):
                return loss_of(self._train(x, y, accuracy=False))
            self._set_rate()
            loss = self._repeat.mean_loss(x, y)
            self._updates += 1
            return loss

    @exclusively
    def flush(self) -> None:
        """Applies the gradients that have accumulated since the last update, if any.

        Across ranks, all of them then hold the same model.
        """
        if self._ranks:
            self._ranks.flush()
            self._ranks.replicas.align()
        if not self._batches:
            return
        self._set_rate()
        self._steps.get(self._summed, self._compile_update).run([])
        self._updates += 1
        self._batches, self._rows, self._summed = 0, 0, frozenset()

    def fit(
        self,
        data: Any,
        epochs: int = 10,
        batch_size: int = 64,
        *,
        val: Any = None,
        shuffle: bool = True,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        checkpoint_every: float = 300,
        patience: int | None = None,
        keep_best: bool = False,
        monitor: str | None = None,
        tensorboard: bool = False,
        verbose: bool = True,
    ) -> list[Metrics]:
        """Trains on a Dataset, Samples, `(x, y)` or an iterable of batches. Returns each epoch's metrics.

        `val` is scored after each epoch, and defaults to a Dataset's held-out rows. The folder `out` gets the
        model, the metrics, a report, and a checkpoint after each epoch and every `checkpoint_every` seconds.
        """
        plan = Plan(
            epochs, batch_size, shuffle, resume, checkpoint_every, patience, keep_best, monitor, tensorboard
        )
        return fit(self, data, val, plan, out, verbose=verbose)

    def evaluate(self, data: Any, batch_size: int | None = None) -> Score:
        """The `loss` and `accuracy` in inference mode. Of a Dataset it takes the held-out rows, if any."""
        return evaluate(self, data, batch_size)

    @exclusively
    @explaining_out_of_memory()
    def export_step(self, folder: str | os.PathLike[str], x: Any, y: Any = None) -> None:
        """Writes `step.onnx`, one whole update on batches shaped like this one, and `state.safetensors`."""
        if self._ranks and not self._ranks.replicas.ready_for_export():
            return
        inputs = inputs_of(self.model, x)
        self._set_rate()
        target = None if y is None else type_of(self.model._host_target(y))
        export_step(self._tracer, BatchTypes(types_of(inputs), target), self._memory, folder)

    def _rewind(self, updates: int) -> None:
        """Sets the host's counters for state that was saved after so many updates."""
        self._updates, self._rate = updates, None
        if self._ranks:
            self._ranks.replicas.drift()
        self._batches, self._rows, self._summed = 0, 0, frozenset()

    @exclusively
    def _train(self, x: Any, y: Any, *, accuracy: bool) -> Score:
        if self._ranks:
            return self._ranks.train(x, y, accuracy=accuracy)
        if self._accumulate == 1:
            self._set_rate()
            score = self._run(self._tracer.whole, x, y, accuracy=accuracy)
            self._updates += 1
            return score
        self._state.first_row.variable.write(self._rows)
        score = self._run(self._tracer.accumulate, x, y, accuracy=accuracy)
        self._batches += 1
        if self._batches == self._accumulate:
            self.flush()
        return score

    @exclusively
    def _score(self, x: Any, y: Any, read: _Read = score_of) -> Score:
        """Loss and accuracy of one batch in inference mode."""
        return self._run(self._tracer.forward, x, y, accuracy=True, read=read)

    def _run(self, part: _Part, x: Any, y: Any, *, accuracy: bool, read: _Read = score_of) -> Score:
        inputs = inputs_of(self.model, x)
        arrays = [*inputs.values()] if y is None else [*inputs.values(), self.model._host_target(y)]
        if _is_empty(inputs, arrays):
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise DataError(f"The batch is empty: its arrays are {shapes}. Give at least one row.")
        if self._kernels is not None:
            training = part != self._tracer.forward
            with EagerTrace(arrays, self._kernels, training=training).active() as eager:
                (score,) = eager.finish([packed(part(eager, _types(inputs, arrays), accuracy=accuracy))])
            return self._counted(read(score), arrays, self._summed_by(eager))

        def compile_() -> _Step:
            types = _types(inputs, arrays)
            with Trace(training=part != self._tracer.forward).active() as trace:
                score = packed(part(trace, types, accuracy=accuracy))
            return self._compile(trace, {unused_name("score", trace.feeds): score})

        step = self._steps.get(
            (part.__name__, accuracy, *inputs, *[(a.dtype, a.shape) for a in arrays]), compile_
        )
        as_given = len(arrays) == 2 and arrays[0] is x and arrays[1] is y
        if as_given and part == self._tracer.whole and not accuracy and self._device.kind == "cpu":
            self._repeat = Repeat(step.run, x, y, self._steps.watcher())
        return self._counted(read(step.run.start(step.run.checked(arrays))), arrays, step.summed)

    def _counted(self, score: Score, arrays: list[Array], summed: frozenset[Parameter]) -> Score:
        if summed:
            self._summed |= summed
            self._rows += next((len(array) for array in arrays if array.ndim), 1)
        return score

    def _compile_update(self) -> _Step:
        with Trace(training=True).active() as trace:
            self._tracer.apply_accumulated(trace, [p for p in self._state.gradient_sums if p in self._summed])
        return self._compile(trace, {})

    def _compile(self, trace: Trace, outputs: dict[str, Value]) -> _Step:
        settings = (self._state.names(), self._device, self._threads, self._memory)
        compiled = self._target.compile(lambda target: Compiled(trace, outputs, *settings, target))
        return _Step(compiled, self._summed_by(trace))

    def _summed_by(self, trace: Trace) -> frozenset[Parameter]:
        return frozenset(p for p, total in self._state.gradient_sums.items() if total in trace.writes)

    def _set_rate(self) -> None:
        rate = self.optimizer._rate(self._updates)
        if rate != self._rate:
            self._state.learning_rate.variable.write(rate)
            self._rate = rate


def _kind(given: object) -> str:
    return f"PyTorch {type(given).__name__}" if is_from_torch(given) else type(given).__name__


def _is_empty(inputs: Inputs, arrays: list[Array]) -> bool:
    """One input may be empty beside others, as a decoder's cache is at first."""
    if inputs and not any(array.size for array in inputs.values() if array.ndim):
        return any(array.ndim for array in inputs.values())
    return len(arrays) > len(inputs) and arrays[0].shape[:1] == arrays[-1].shape[:1] == (0,)


def _types(inputs: Inputs, arrays: list[Array]) -> BatchTypes:
    """`arrays` holds the inputs, and then the target if there is one."""
    return BatchTypes(types_of(inputs), type_of(arrays[-1]) if len(arrays) > len(inputs) else None)
