"""What a run shows in its folder: report.html, and TensorBoard events if they were asked for."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from onward.ir import Array
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.checkpoint.snapshot import Arrays
from onward.training.plan import Plan
from onward.training.progress import Progress, best_epoch
from onward.training.report.matrix import Matrix
from onward.training.report.page import render
from onward.training.report.subject import Subject, describe_run
from onward.training.report.tensorboard import EventLog

__all__ = ["Report", "describe_run"]

_CELLS, _EPOCH = "report/confusion", "report/epoch"


class Report:
    def __init__(self, folder: RunFolder, subject: Subject, plan: Plan) -> None:
        self._folder, self._subject, self._plan = folder, subject, plan
        self._events = EventLog(folder.path / "tensorboard") if plan.tensorboard else None
        # The confusion matrix goes into each checkpoint, since it may be that of a much earlier epoch.
        self.stored: Arrays = {}

    def keep(self, epoch: int, cells: Array) -> None:
        """Stores the confusion matrix of the weights that the run would deliver if it ended now."""
        self.stored = {_CELLS: cells, _EPOCH: np.array([epoch])} if len(cells) else {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.stored = {name: state[name] for name in (_CELLS, _EPOCH) if name in state}

    def write(self, progress: Progress, failure: str | None = None) -> None:
        if not progress.history:
            return
        kept = progress.kept_epoch if self._plan.keep_best else None
        stored, names = self.stored, self._subject.class_names
        matrix = Matrix(stored[_CELLS], names, stored[_EPOCH].item()) if stored else None
        self._folder.write_report(
            render(self._subject, progress.history, self._status(progress), kept, matrix, failure)
        )
        if self._events:
            with self._folder.writing():
                self._events.write(progress.history)

    def close(self) -> None:
        if self._events:
            with suppress(OSError):  # fails only after a failed write, which was reported
                self._events.close()

    def _status(self, progress: Progress) -> str:
        history, plan = progress.history, self._plan
        done = len(history)
        if done >= plan.epochs:
            return f"Finished after {done} epoch{'s' * (done > 1)}"
        monitor = plan.monitored(validated=history[-1]["val_loss"] is not None)
        if plan.patience and done - best_epoch(history, monitor) >= plan.patience:
            return f"Stopped early after {done} of {plan.epochs} epochs"
        return f"{done} of {plan.epochs} epochs done"
