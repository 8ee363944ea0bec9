"""What a run shows: a live bar on a terminal, and plain lines elsewhere."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from onward.errors import printable
from onward.training.plan import Plan
from onward.training.progress import Metrics
from onward.training.score import Score

# Drawing takes about as long as a small step, so the bar is redrawn at intervals.
_BAR_SECONDS, _LINE_SECONDS = 0.2, 30


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A closed pipe, as after `| head`, must not end the run."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Prints text as it is: names and labels are the user's, and may look like markup."""
    return _Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Display:
    def __init__(self, plan: Plan, length: int | None, *, quiet: bool) -> None:
        self._console = plain_console(quiet=quiet)
        self._plan, self._epochs, self._length = plan, plan.epochs, length
        self._bar: Progress | None = None
        self._title = ""
        self._due = 0.0

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    @contextmanager
    def epoch(self, number: int, position: int) -> Iterator[None]:
        self._title, self._due = self._epoch_title(number), time.monotonic() + _LINE_SECONDS
        if self._console.quiet or not self._console.is_interactive:
            yield
            return
        columns = (
            TextColumn(self._title),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(compact=True),
        )
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._bar.add_task("compiling" if number == 1 else "", total=self._length, completed=position)
        self._due = 0
        with self._bar:
            yield

    def advance(self, now: float, position: int, score: Score) -> None:
        if now < self._due:
            return
        figures = _figures(score.loss, score.accuracy)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=position, description=figures, refresh=True)
        else:
            done = f"{position / self._length:.0%}" if self._length else position
            self.say(f"{self._title}  at {done}  {figures}")
        self._due = now + (_BAR_SECONDS if self._bar else _LINE_SECONDS)

    def evaluating(self) -> None:
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], completed=self._length, description="evaluating", refresh=True
            )

    def summarize(self, metrics: Metrics) -> None:
        parts = [self._epoch_title(metrics["epoch"])]
        for split in ("train", "val"):
            if metrics[f"{split}_loss"] is not None:
                figures = [_figures(metrics[f"{split}_loss"], metrics[f"{split}_accuracy"])]
                for key, value in metrics.items():
                    name, metric = key.removeprefix(f"{split}_"), self._plan.metric(key)
                    if name not in (key, "loss", "accuracy"):
                        figures.append(f"{name} {metric.format(value) if metric else _loss(value)}")
                parts.append(f"{split} {', '.join(figures)}")
        self.say("   ".join([*parts, f"{metrics['seconds']:.1f} s"]))

    def _epoch_title(self, number: int) -> str:
        return f"epoch {number:{len(str(self._epochs))}}/{self._epochs}"


def _figures(loss: float, accuracy: float | None) -> str:
    return f"loss {_loss(loss)}" + ("" if accuracy is None else f", accuracy {accuracy:6.2%}")


def _loss(value: float) -> str:
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.1e}"
