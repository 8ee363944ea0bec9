"""Chooses the task and the loss from the flags, the model's metadata and the data."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onward.cli.flags import given
from onward.cli.jobs.factory import find_function, is_python
from onward.cli.options import LossOptions
from onward.data import DataInfo, Dataset
from onward.data.readers.arrays import Targets
from onward.data.request import Request
from onward.errors import DataError, OnwardError, warn
from onward.frontend.losses import IGNORED, LOSSES, Loss, find_loss
from onward.tasks import TASKS, find_task, guess_task
from onward.tasks.classify import CROSS_ENTROPY
from onward.tasks.multilabel import MultiLabel
from onward.tasks.task import Clues, DataSource, Task
from onward.training.metrics import Metric, find_metrics
from onward.training.preparation.card import Card, loss_name


@dataclass(frozen=True)
class Objective:
    """A task with its loss. `loss_options` has the names of the flags, as in a model's metadata."""

    task: Task
    loss: str
    loss_options: Mapping[str, Any]
    is_guess: bool

    def make_loss(self) -> Loss:
        kind, arguments = self.task.losses.get(self.loss), {}
        for flag, value in self.loss_options.items():
            name = "weight" if flag == "class_weights" else flag
            if kind and name in inspect.signature(kind).parameters:
                arguments[name] = value
            else:
                warn_unused(flag, f"the loss {self.loss}")
        if kind is None:
            return find_function(self.loss)
        try:
            return kind(**arguments)
        except (TypeError, ValueError) as error:
            message = f"The model's stored loss options are corrupt ({error}). Give --loss."
            raise OnwardError(message) from None

    def metrics(self, names: list[str] | None, info: DataInfo) -> tuple[Metric, ...]:
        """The task's own, and those that the user names."""
        given = [find_function(name) if is_python(name) else name for name in names or ()]
        return find_metrics(given, self.task.metrics(info, self.loss))

    def stored_in(self, card: Card) -> Card:
        if self.loss in self.task.losses:
            return replace(card, task=self.task.name, loss=self.loss, loss_options=dict(self.loss_options))
        # A model's file never names code to run, nor keeps a guess that was made for that code.
        return replace(card, task=None if self.is_guess else self.task.name, loss=None, loss_options={})


@dataclass(frozen=True)
class Preferences:
    """The task and the loss as far as the flags and the model's metadata say. The data decides the rest."""

    task: Task | None = None
    loss: str | None = None
    loss_options: Mapping[str, Any] = field(default_factory=dict)
    task_is_named: bool = False

    @classmethod
    def of(cls, card: Card, task_name: str | None, flags: LossOptions) -> "Preferences":
        task, options = find_task(task_name) if task_name else None, given(replace(flags, loss=None))
        loss = flags.loss
        if loss is not None and not (is_python(loss) or _is_known(loss)):
            loss = loss_name(find_loss(loss))
        if loss is None and _is_known(card.loss) and (task is None or card.loss in task.losses):
            loss, options = card.loss, card.loss_options | options
        if task and _is_known(loss) and loss not in task.losses:
            losses = ", ".join(task.losses)
            raise OnwardError(f"The task {task.name} does not use the loss {loss}. Its losses are {losses}.")
        if task is None and card.task and (loss == card.loss or not (card.loss or _is_known(loss))):
            task = find_task(card.task)
        return cls(task, loss, options, bool(task_name))

    def request(self, request: Request, stored: DataInfo | None = None) -> Request:
        """Tells the readers what a file's labels are."""
        targets: Targets | None = None
        if self.loss in LOSSES:
            targets = "labels" if self.loss == CROSS_ENTROPY else "values"
        elif self.task:
            targets = self.task.targets
        elif stored:
            targets = "labels" if stored.classes else "values"
        ignored = self.loss_options.get("ignore_index", IGNORED)
        request = replace(request, has_label_sets=isinstance(self.task, MultiLabel))
        return replace(request, targets=targets, ignored=ignored, own_loss=is_python(self.loss or ""))

    def read(self, source: DataSource) -> tuple[Task, Dataset]:
        """Returns the data, and the task that has read it."""
        task = self.task or guess_task(Clues(self.loss, source=source))
        try:
            data = task.read(source)
        except DataError as error:
            if not self.task_is_named:
                raise
            raise DataError(f"With --task {task.name}: {error}") from error
        if self.task_is_named and not task.accepts(data, source.request):
            held = f"{data.info.target_size} number(s) a row"
            held = f"{data.info.classes} distinct labels" if data.info.classes else held
            raise DataError(
                f"The task {task.name} needs {task.needs}, but {source.name} has {held}. "
                "Correct the labels, or leave out --task."
            )
        if limit := source.request.limit:
            data = replace(data, train=data.train.head(limit), val=data.val and data.val.head(limit))
        return task, data

    def decide(self, source: DataSource, info: DataInfo, width: int | None) -> Objective:
        """`width` is the size of one row of the model's output, if it is known."""
        if self.loss in LOSSES and self.loss != CROSS_ENTROPY and (info.classes or 0) > 2 and width != 1:
            raise OnwardError(
                f"The data has labels of {info.classes} classes, and the loss {self.loss} needs a number for "
                f"each output. Use {CROSS_ENTROPY}, or save such numbers as y in a .npz file."
            )
        task = self.task or guess_task(Clues(self.loss, width, info, source))
        return Objective(task, self.loss or task.default_loss(width), self.loss_options, self.task is None)


def _is_known(loss: str | None) -> bool:
    return any(loss in task.losses for task in TASKS.values())


def warn_unused(flag: str, subject: str) -> None:
    warn(f"--{flag.replace('_', '-')} has no effect with {subject}.")
