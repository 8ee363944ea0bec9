"""The public face of training."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from onward.backends import BackendChoice, find_device
from onward.errors import OnwardError
from onward.frontend.inference import call_as_trained
from onward.frontend.jit import Jit
from onward.frontend.jit.fingerprint import Fingerprint
from onward.frontend.losses import LossLike, find_loss
from onward.frontend.nn.module import Module
from onward.frontend.optim import Optimizer
from onward.frontend.tensor.pytorch import is_from_torch
from onward.ir.types import FLOAT16
from onward.passes import MemoryPlan
from onward.runtime import count_threads, current_world, exclusively, explaining_out_of_memory
from onward.training.callbacks import Listener, find_callbacks
from onward.training.evaluation import evaluate
from onward.training.exchange.dist_option import DEFAULT_SPARS, FP32, find_dist_option
from onward.training.exchange.ranks import RankExchange, RankOptions
from onward.training.exchange.single import Exchange
from onward.training.fit import fit
from onward.training.metrics import MetricsLike, find_metrics
from onward.training.plan import Plan
from onward.training.progress import Metrics
from onward.training.score import Evaluation
from onward.training.step.batch import HostBatch
from onward.training.step.lazy_result import loss_of
from onward.training.step.portable import export_step
from onward.training.step.precision import find_precision, warn_if_emulated
from onward.training.step.state import TrainingState
from onward.training.step.stepper import Stepper
from onward.training.step.tracer import StepTracer


class Trainer:
    def __init__(
        self,
        model: Module,
        loss: LossLike,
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
        ema: float | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise OnwardError(
                f"The model is a {_kind(model)}. Pass an `onward.nn.Module`, or `onward.load` an ONNX file."
            )
        if not isinstance(optimizer, Optimizer):
            raise OnwardError(f"The optimizer is a {_kind(optimizer)}. Pass one from `onward.optim`.")
        if accumulate < 1:
            raise OnwardError(f"accumulate must be at least 1, not {accumulate}.")
        if ema is not None and not 0 < ema < 1:
            raise OnwardError(f"ema is a decay between 0 and 1, such as 0.999, not {ema}.")
        if not graph and str(device).lower().startswith("cuda"):
            raise OnwardError("Op by op, a step runs on the CPU only. Leave out --no-graph (`graph=False`).")
        world, dtype = current_world(), find_precision(precision)
        device = "cpu" if not graph and str(device).lower() == "auto" else device
        place = find_device(device, world.local_rank, world.local_size)
        choice = BackendChoice(
            target, place, count_threads(threads, world.cores), eager=not graph, precision=dtype
        )
        warn_if_emulated(dtype, choice.backend)
        # bfloat16 has the range of float32, and needs no loss scale.
        state = TrainingState(model, seed, scales_loss=dtype == FLOAT16, ema=ema)
        tracer = StepTracer(state, find_loss(loss), optimizer, dtype, choice)
        jit = Jit(
            choice,
            lambda: Fingerprint(model, tracer.loss, vars(optimizer).get("_revision")),
            state.names,
            MemoryPlan(sequential, recompute),
        )
        call_as_trained(model, choice)
        options = RankOptions(find_dist_option(dist_option, spars), sync_batchnorm, accumulate)
        if world.world_size > 1:
            self._stepper = Stepper(RankExchange(world, jit, tracer, options, eager=not graph), accumulate)
        else:
            self._stepper = Stepper(Exchange(world, jit, tracer, eager=not graph), accumulate)

    @property
    def global_rank(self) -> int:
        return self._stepper.world.global_rank

    @property
    def local_rank(self) -> int:
        """The rank among those on this host."""
        return self._stepper.world.local_rank

    @property
    def world_size(self) -> int:
        return self._stepper.world.world_size

    @property
    def model(self) -> Module:
        return self._stepper.model

    @property
    def optimizer(self) -> Optimizer:
        return self._stepper.optimizer

    def step(self, x: Any, y: Any = None) -> float:
        """Trains on one batch and returns its mean loss. `x` and `y` are each an array, a tuple or a dict."""
        return self._stepper.step(x, y, loss_of, accuracy=False)

    def flush(self) -> None:
        """Applies the gradients that have accumulated since the last update, if any.

        Across ranks, all of them then hold the same model.
        """
        self._stepper.flush()

    def averaged(self) -> AbstractContextManager[None]:
        """Inside `with`, the model holds the moving average of its weights. `fit` leaves it there itself."""
        if not self._stepper.state.ema:
            raise OnwardError("This trainer keeps no average of the weights. Give it `ema=0.999`.")
        return self._stepper.averaged()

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
        metrics: MetricsLike = None,
        callbacks: Listener | Iterable[Listener] | None = None,
    ) -> list[Metrics]:
        """Trains on a Dataset, Samples, a DataFrame, `(x, y)` or batches. Returns each epoch's metrics.

        `val` is scored after each epoch, and defaults to a Dataset's held-out rows. The folder `out` gets the
        model, the metrics, a report, and a checkpoint after each epoch and every `checkpoint_every` seconds.
        """
        plan = Plan(
            epochs,
            batch_size,
            shuffle,
            resume,
            checkpoint_every,
            patience,
            keep_best,
            monitor,
            tensorboard,
            find_metrics(metrics),
            find_callbacks(callbacks),
        )
        return fit(self._stepper, data, val, plan, out, verbose=verbose)

    def evaluate(
        self, data: Any, batch_size: int | None = None, *, metrics: MetricsLike = None
    ) -> Evaluation:
        """The `loss`, `accuracy` and `metrics` in inference mode. Of a Dataset it takes the held-out rows."""
        return evaluate(self._stepper, data, batch_size, find_metrics(metrics))

    @exclusively
    @explaining_out_of_memory()
    def export_step(self, folder: str | os.PathLike[str], x: Any, y: Any = None) -> None:
        """Writes `step.onnx`, one whole update on batches shaped like this one, and `state.safetensors`."""
        stepper = self._stepper
        if stepper.exchange.ready_for_export():
            stepper.set_rate()
            export_step(stepper.tracer, HostBatch.of(self.model, x, y), stepper.jit.memory, folder)


def stepper_of(trainer: Trainer) -> Stepper:
    """For the commands, which need more than the public methods."""
    return trainer._stepper  # noqa: SLF001


def _kind(given: object) -> str:
    return f"PyTorch {type(given).__name__}" if is_from_torch(given) else type(given).__name__
