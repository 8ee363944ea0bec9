"""The kinds of job that a model is trained for. To add one, subclass `Task` and list it in `TASKS`."""

from onward.errors import OnwardError
from onward.tasks.classify import Classify
from onward.tasks.language_model import LanguageModel
from onward.tasks.multilabel import MultiLabel
from onward.tasks.pairs import Pairs
from onward.tasks.regress import Regress
from onward.tasks.segment import Segment
from onward.tasks.tag import Tag
from onward.tasks.task import Clues, Task
from onward.training.preparation.card import Card

# A guess takes the first task that suits, so the special ones come before the general ones.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (LanguageModel(), Segment(), Tag(), Pairs(), MultiLabel(), Classify(), Regress())
}


def find_task(name: str) -> Task:
    if name.lower() not in TASKS:
        raise OnwardError(f"There is no task {name!r}. Use one of {', '.join(sorted(TASKS))}.")
    return TASKS[name.lower()]


def guess_task(clues: Clues) -> Task:
    """Chooses among the tasks that use the loss, or among all if none does. The last is the fallback."""
    tasks = [task for task in TASKS.values() if clues.loss in task.losses] or list(TASKS.values())
    return next((task for task in tasks if task.suits(clues)), tasks[-1])


def infer_task(card: Card, width: int | None, *, names_classes: bool) -> Task:
    """The task of a model that has not stored one. A foreign file that gives a row of scores classifies."""
    if card.loss:
        return guess_task(Clues(card.loss, width, card.info))
    classifies = card.info.classes if card.info else names_classes or (width or 0) > 1
    return Classify() if classifies else Regress()
