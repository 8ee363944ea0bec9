"""A run's report.html, one file with no script and nothing to fetch, and its TensorBoard events."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from onward.errors import printable
from onward.ir import Array
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.checkpoint.snapshot import Arrays
from onward.training.feeds import Feed, RowFeed
from onward.training.plan import Plan
from onward.training.progress import Metrics, Progress
from onward.training.report.curves import SPLITS, curve
from onward.training.report.examples import Example, worst_examples
from onward.training.report.matrix import Matrix
from onward.training.report.subject import Subject
from onward.training.report.tensorboard import EventLog
from onward.training.step.stepper import Stepper

if TYPE_CHECKING:
    from jinja2 import Template

_CELLS, _EPOCH = "report/confusion", "report/epoch"
_MOST_EPOCHS_LISTED = 25


class Report:
    def __init__(self, folder: RunFolder, subject: Subject, plan: Plan) -> None:
        self._folder, self._subject, self._plan = folder, subject, plan
        self._events = EventLog(folder.path / "tensorboard") if plan.tensorboard else None
        # The confusion matrix goes into each checkpoint, since it may be that of a much earlier epoch.
        self.stored: Arrays = {}
        self._examples: Sequence[Example] = ()

    def finish(self, stepper: Stepper, val: Feed | None, progress: Progress, failure: str | None) -> None:
        """Writes the page with examples, for which the model must hold the weights that it delivers."""
        if isinstance(val, RowFeed):
            self._examples = worst_examples(stepper, val.samples, self._subject.info)
        self.write(progress, failure)

    def keep(self, epoch: int, cells: Array) -> None:
        """Stores the confusion matrix of the weights that the run would deliver if it ended now."""
        self.stored = {_CELLS: cells, _EPOCH: np.array([epoch])} if len(cells) else {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.stored = {name: state[name] for name in (_CELLS, _EPOCH) if name in state}

    def write(self, progress: Progress, failure: str | None = None) -> None:
        if not progress.history:
            return
        history, stored = progress.history, self.stored
        kept, listed = progress.kept_epoch if self._plan.keep_best else None, history[-_MOST_EPOCHS_LISTED:]
        titles = _titles(history[-1])
        names = dict.fromkeys(["loss", *(key.partition("_")[2] for key in titles)])
        page = _template().render(
            subject=self._subject,
            history=history,
            status=self._status(history),
            kept=kept,
            matrix=Matrix(stored[_CELLS], self._subject.class_names, stored[_EPOCH].item())
            if stored
            else None,
            failure=failure,
            examples=self._examples,
            curves=[curve(history, name, percent=self._is_percent(f"val_{name}")) for name in names],
            titles=titles,
            columns=list(reversed(titles)),
            figure=self._figure,
            listed=[history[kept - 1], *listed] if kept and kept < listed[0]["epoch"] else listed,
        )
        self._folder.write_report(page.encode(errors="replace"))
        if self._events:
            with self._folder.writing():
                self._events.write(history)

    def close(self) -> None:
        if self._events:
            with suppress(OSError):  # fails only after a failed write, which was reported
                self._events.close()

    def _is_percent(self, key: str) -> bool:
        return bool((metric := self._plan.metric(key)) and metric.percent)

    def _figure(self, epoch: Metrics, key: str) -> str:
        if (value := epoch.get(key)) is None:
            return "\N{EN DASH}"
        if metric := self._plan.metric(key):
            return metric.format(value)
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e3 else f"{value:.2e}" if value else "0"

    def _status(self, history: list[Metrics]) -> str:
        done, epochs = len(history), self._plan.epochs
        if done >= epochs:
            return f"Finished after {done} epoch{'s' * (done > 1)}"
        if self._plan.is_out_of_patience(history):
            return f"Stopped early after {done} of {epochs} epochs"
        return f"{done} of {epochs} epochs done"


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader  # imported late, since only a run with a folder needs it

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        # Spells out control characters in text. A macro's result is markup, and stays as it is.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals |= {"splits": SPLITS}
    environment.filters |= {
        "duration": _duration,
        "thousands": "{:,.0f}".format,
        "share_of": lambda part, whole: f"{part / whole:.1%}" if whole else "\N{EN DASH}",
    }
    return environment.get_template("page.html")


def _titles(epoch: Metrics) -> dict[str, str]:
    """Of the figures that an epoch has, by key. The metrics come first and the loss last."""
    names = dict.fromkeys(key.partition("_")[2] for key in epoch if key.partition("_")[0] in SPLITS)
    titles = {
        f"{split}_{name}": f"{SPLITS[split]} {name}"
        for name in sorted(names, key=lambda name: name == "loss")
        for split in ("val", "train")
    }
    return {key: title for key, title in titles.items() if epoch.get(key) is not None}


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes = round(seconds / 60)
    return f"{seconds / 60:.1f} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
