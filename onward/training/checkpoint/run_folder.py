"""The folder of a run: the model, checkpoints, metrics and a report. One process uses it at a time."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from onward.errors import OnwardError
from onward.frontend.imported.files.reading import (
    CHECKPOINT_FOLDER as CHECKPOINT_FOLDER,
    METRICS_FILE as METRICS_FILE,
    MODEL_FILE as MODEL_FILE,
)
from onward.frontend.imported.files.saving import replacing, writing
from onward.runtime import World
from onward.training.checkpoint.files import Checkpoints
from onward.training.progress import Metrics

REPORT_FILE = "report.html"
_LOCK_FILE = ".lock"
# Written instead of model.onnx if the model cannot be exported as a graph.
WEIGHTS_FILE = "model.safetensors"
# What a checkpoint without notes implies: all runs made these choices before notes were stored.
_BEFORE_NOTES = {"recipe": False, "old_guesses": True, "may_shrink": False}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], companions: Mapping[str, bytes] | None = None) -> None:
        self.path, self._companions = Path(path).expanduser(), companions or {}
        self.model = self.path / MODEL_FILE
        self.report = self.path / REPORT_FILE
        self.checkpoints = Checkpoints(self.path / CHECKPOINT_FOLDER)
        self._metrics = self.path / METRICS_FILE
        # The system drops this lock with the process, so a killed run leaves none behind.
        self._lock = FileLock(self.path / _LOCK_FILE, blocking=False)
        self._is_new = False

    def notes(self, world: World) -> dict[str, Any]:
        """The automatic choices that the run in this folder made when it began. Empty if there is no run."""
        facts = world.on_rank_zero(self.checkpoints.facts)
        return dict(facts.get("notes", _BEFORE_NOTES)) if facts else {}

    def claim(self, *, resume: bool) -> None:
        """Locks the folder. Refuses one in which the results of another run could be overwritten."""
        with self.writing():
            if self.path.is_file():
                raise OnwardError(f"{self.path} is a file. Give a folder for the run.")
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise OnwardError(
                    f"A run that is still going uses {self.path}. Stop it, or choose another folder."
                ) from None
        if self.checkpoints.numbered():
            if not resume:
                raise OnwardError(
                    f"{self.path} holds another run. Continue it with --resume (`resume=True`), or choose "
                    "another folder."
                )
        elif found := [path.name for path in self._in_the_way()]:
            raise OnwardError(
                f"{self.path} holds {' and '.join(found)} but no checkpoint to resume from, and a new run "
                "would overwrite that. Choose another folder."
            )

    def _in_the_way(self) -> Iterator[Path]:
        yield from (path for path in (self.model, self._metrics, self.report) if path.exists())
        for name, content in self._companions.items():
            if (path := self.path / name).is_file() and path.read_bytes() != content:
                yield path

    def release(self) -> None:
        """A run that failed before it wrote anything leaves no folder behind."""
        if self._lock.is_locked and self._is_new and list(self.path.glob("*")) == [self.path / _LOCK_FILE]:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()

    def reset_metrics(self, history: list[Metrics]) -> None:
        """The checkpoint decides which epochs are done, whatever a killed run has left in this file."""
        with self.writing(), replacing(self._metrics) as file:
            file.writelines(map(_line, history))

    def append_metrics(self, metrics: Metrics) -> None:
        with self.writing(), self._metrics.open("ab") as file:
            file.write(_line(metrics))

    def write_companions(self) -> None:
        """The files that other programs need beside the model, such as its tokenizer."""
        for name, content in self._companions.items():
            with writing(self.path / name) as file:
                file.write(content)

    def write_report(self, page: bytes) -> None:
        with self.writing(), replacing(self.report) as file:
            file.write(page)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OnwardError(
                f"Cannot write into {self.path}: {error.strerror}. Make room, or choose another folder."
            ) from None


def _line(metrics: Metrics) -> bytes:
    """JSON has no NaN."""
    finite = {key: value if math.isfinite(value or 0) else None for key, value in metrics.items()}
    return (json.dumps(finite) + "\n").encode()
