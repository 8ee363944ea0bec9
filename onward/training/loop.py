"""The loop over epochs, with its evaluations, checkpoints and reasons to stop."""

import math
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from onward.errors import OnwardError, OnwardWarning
from onward.frontend.optim import FineTune
from onward.training.callbacks import Event
from onward.training.checkpoint.run import Run
from onward.training.checkpoint.snapshot import MODEL, Arrays, capture, first_non_finite, stored_state
from onward.training.display import Display
from onward.training.divergence import explain
from onward.training.evaluation import Confusion, score_feed
from onward.training.feeds import Feed, run_updates
from onward.training.metrics.meter import Meter
from onward.training.plan import Plan
from onward.training.progress import Metrics, Progress
from onward.training.recipe import fine_tuning
from onward.training.score import Score
from onward.training.signals import LoaderStopped, StopRequest, stop_for
from onward.training.step.average import install_average
from onward.training.step.lazy_result import LateScore
from onward.training.step.stepper import Stepper
from onward.training.verdict import Verdict

# A failed step is replayed from the last snapshot, so these bound the wait and the batches that are held.
_SNAPSHOT_SECONDS, _HELD_BYTES = 20, 1 << 26
_EXPORT_SECONDS = 60


class _StoppedByCallback(Exception):
    pass


class Loop:
    """The ranks decide together when to save and when to stop, by one small all-reduce after each update."""

    def __init__(
        self,
        stepper: Stepper,
        train: Feed,
        val: Feed | None,
        plan: Plan,
        run: Run | None,
        display: Display,
        meter: Meter | None,
        *,
        pretrained: bool | None,
    ) -> None:
        self._pretrained, self._meter = pretrained, meter
        self._stepper, self._world = stepper, stepper.world
        self._train, self._val, self._plan, self._run, self._display = train, val, plan, run, display
        self._progress = Progress(earlier_epochs=stepper.epochs, updates=stepper.updates)
        self._monitor = plan.monitored(validated=val is not None)
        self._best: Arrays = {}
        self._stop = StopRequest()
        self._example: Any = None
        # The last state that is known to be finite, and the progress then.
        self._snapshot: Arrays = {}
        self._snapshot_progress = self._progress
        self._snapshot_due = self._save_due = math.inf
        self._clock = time.monotonic()

    def run(self) -> list[Metrics]:
        stepper, plan, pretrained = self._stepper, self._plan, self._pretrained
        # A resumed run is compared with the model before it was restored, and a new one with its fitted head.
        new_verdict = partial(
            Verdict,
            stepper,
            self._train,
            self._val,
            self._meter,
            pretrained=bool(pretrained),
            scores_a_sample=plan.scores_a_sample,
        )
        before_restoring = new_verdict() if plan.resume else None
        found = None
        with ExitStack() as stack:
            if self._run:
                stack.callback(self._run.folder.release)
                stack.callback(self._run.report.close)
                self._resume(found := self._run.open(resume=plan.resume))
            progress, say = self._progress, self._display.say
            if isinstance(stepper.optimizer, FineTune):
                stack.enter_context(fine_tuning(stepper, self._train, plan, progress, pretrained, say))
            verdict = before_restoring if found and before_restoring else new_verdict()
            if self._run:
                stack.enter_context(self._stop.listening())
                self._save_due = time.monotonic() + self._plan.checkpoint_every
            self._take_snapshot()
            if self._best:  # a weight that was frozen until now had its present value in the best epoch too
                self._best = self._snapshot_weights() | self._best
            while len(progress.history) < plan.epochs and not plan.is_out_of_patience(progress.history):
                try:
                    self._epoch(verdict)
                except LoaderStopped:
                    stepper.rewind(stepper.updates)  # drops the unfinished update
                    self._checkpoint(save=True)
                    self._interrupt()
                except _StoppedByCallback:
                    self._display.say(f"A callback has stopped the run after step {progress.updates}.")
                    stepper.flush()
                    stepper.epochs = progress.order
                    self._deliver_model()
                    return progress.history
            self._finish(verdict)
        return progress.history

    def _resume(self, found: tuple[Progress, Arrays] | None) -> None:
        if found is None:
            return
        self._progress, self._best = found
        done = len(self._progress.history)
        if done >= self._plan.epochs:
            self._display.say(f"The run has done {done} epochs. Ask for more to train on.")
        else:
            self._display.say(f"Resuming in epoch {done + 1}, after step {self._progress.updates}.")

    def _epoch(self, verdict: Verdict) -> None:
        progress, confusion = self._progress, Confusion()
        self._clock = time.monotonic()
        with self._display.epoch(len(progress.history) + 1, progress.position):
            batches = self._train.epoch(progress.order, progress.position)
            for group, score in run_updates(self._stepper, batches):
                progress.position, self._example = group[-1].end, group[0].x
                verdict.observe(group[0].y, score)
                self._after_update(score)
            self._check_finite()
            self._stepper.flush()  # afterwards all ranks hold the same model
            self._display.evaluating()
            with self._stepper.averaged():
                val = score_feed(self._stepper, self._val, confusion, self._meter) if self._val else None
        self._count_time()
        score, metrics = progress.score, progress.end_epoch(val)
        self._end_epoch(metrics, confusion)
        if self._notify(score, metrics):
            raise _StoppedByCallback

    def _notify(self, score: Score, metrics: Metrics | None = None) -> bool:
        """Calls the callbacks, and returns whether one of them, on any rank, asks to stop."""
        stepper, norm = self._stepper, self._stepper.state.gradient_norm
        if norm is None or not self._plan.callbacks:
            return False
        epoch, rate = len(self._progress.history) + (metrics is None), stepper.state.learning_rate.numpy()
        event = Event(
            epoch, stepper.updates, score.loss, score.terms, float(rate), float(norm.numpy()), metrics
        )
        for callback in self._plan.callbacks:
            callback(event)
        return any(self._world.share(event.stops))

    def _after_update(self, score: Score) -> None:
        now, progress = time.monotonic(), self._progress
        stop, save = self._stop.signal, now > self._save_due
        snapshot = now > self._snapshot_due or self._train.held_bytes > _HELD_BYTES
        if self._world.world_size > 1:
            stop, save, snapshot = self._world.sum(np.array([stop, save, snapshot], np.float64)).tolist()
        earlier, progress.score = progress.score, progress.score + score
        progress.updates = self._stepper.updates
        # A GPU is still running this update. Waiting for its score would leave it idle until the next batch.
        known = earlier if isinstance(score, LateScore) else progress.score
        if not math.isfinite(known.total):
            self._raise_diverged()
        self._display.advance(now, progress.position, known)
        called_off = self._notify(score)
        if stop or save or snapshot or called_off:
            self._checkpoint(save=bool(stop or save or called_off))
        if stop:
            self._interrupt()
        if called_off:
            raise _StoppedByCallback

    def _checkpoint(self, *, save: bool) -> None:
        self._check_finite()
        self._count_time()
        self._take_snapshot()
        if save:
            self._save()

    def _end_epoch(self, metrics: Metrics, confusion: Confusion) -> None:
        progress = self._progress
        # Earlier epochs do not compete if their weights were not kept.
        candidates = progress.history[progress.kept_epoch - 1 :]
        improved = self._plan.keep_best and self._plan.best_epoch(candidates) == metrics["epoch"]
        progress.kept_epoch = metrics["epoch"] if improved else progress.kept_epoch
        self._take_snapshot()
        if improved:
            self._best = self._delivered_weights()
        is_kept = improved or not self._plan.keep_best
        if self._run and is_kept:
            self._run.report.keep(metrics["epoch"], confusion.cells(self._world))
        self._save()
        if self._run:
            self._run.log(progress)
        self._display.summarize(metrics)
        if self._run and metrics["epoch"] < self._plan.epochs:
            due = time.monotonic() - self._run.exported_at > _EXPORT_SECONDS
            if self._world.share(due)[0] and is_kept:
                with self._stepper.averaged():
                    self._run.export(self._example)
            if any(self._world.share(self._stop.signal)):
                self._interrupt()

    def _finish(self, verdict: Verdict) -> None:
        history, monitor = self._progress.history, self._monitor
        self._stepper.epochs = self._progress.order
        if len(history) < self._plan.epochs:
            best = self._plan.best_epoch(history)
            self._display.say(f"Stopped early: {monitor} has not improved since epoch {best}.")
        self._deliver_model()
        kept = self._progress.kept_epoch if self._plan.keep_best and self._best else len(history)
        failure = self._world.share(verdict.failure(self._progress, history[kept - 1]))[0]
        if self._run:
            finish = partial(self._run.report.finish, self._stepper, self._val, self._progress, failure)
            self._world.on_rank_zero(finish)
        if failure:
            warnings.warn(failure, OnwardWarning, stacklevel=5)

    def _deliver_model(self) -> None:
        """Leaves the weights that the user asked for in the model, and in the run's folder."""
        if self._stepper.state.ema:
            install_average(self._stepper.state.slots)
        if self._plan.keep_best and self._best:
            for name, state in stored_state(self._stepper.state).items():
                if name in self._best:
                    state.assign(self._best[name])
            self._display.say(f"Keeping the weights of epoch {self._progress.kept_epoch}, the best.")
        if self._run:
            self._run.export(next(self._train.epoch()).x if self._example is None else self._example)

    def _count_time(self) -> None:
        self._clock, earlier = time.monotonic(), self._clock
        self._progress.seconds += self._clock - earlier

    def _take_snapshot(self) -> None:
        self._snapshot = {}  # freed first, so that two are never in memory
        self._snapshot, self._snapshot_progress = capture(self._stepper), replace(self._progress)
        self._snapshot_due = time.monotonic() + _SNAPSHOT_SECONDS
        self._train.drop_held()

    def _snapshot_weights(self) -> Arrays:
        return {name: array for name, array in self._snapshot.items() if name.startswith(MODEL)}

    def _delivered_weights(self) -> Arrays:
        if not self._stepper.state.ema:
            return self._snapshot_weights()
        with self._stepper.averaged():
            stored = stored_state(self._stepper.state)
            return {name: stored[name].numpy() for name in self._snapshot_weights()}

    def _save(self) -> None:
        if self._run:
            self._run.save(self._snapshot, self._progress, self._best)
            self._save_due = time.monotonic() + self._plan.checkpoint_every

    def _check_finite(self) -> None:
        """A finite loss can have a gradient that is not, and such weights must reach no checkpoint."""
        names = self._world.share(first_non_finite(self._stepper, self._snapshot))
        if any(names) or not math.isfinite(self._progress.score.total):
            self._raise_diverged()

    def _raise_diverged(self) -> NoReturn:
        then = self._snapshot_progress
        batches = self._train.replay(then.order, then.position)
        cause = explain(self._stepper, self._snapshot, then.updates, batches)
        message = f"Training stopped in epoch {len(then.history) + 1}. {cause}"
        if self._run and self._run.folder.checkpoints.numbered():
            message += f" The last good checkpoint is in {self._run.folder.path}."
        raise OnwardError(message)

    def _interrupt(self) -> NoReturn:
        assert self._run is not None
        self._deliver_model()
        self._display.say(
            f"Interrupted after step {self._progress.updates}, and saved in {self._run.folder.path}. "
            "Continue with --resume (`resume=True`)."
        )
        stop_for(max(self._world.share(self._stop.signal)))
