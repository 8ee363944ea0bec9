"""Chooses a loss from its name, its options and the data."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onward.cli.jobs.answers import Answer
from onward.cli.jobs.factory import find_function, is_python
from onward.data import DataInfo, Dataset
from onward.data.readers.arrays import Targets
from onward.errors import OnwardError, OnwardWarning
from onward.frontend.losses import IGNORED, LOSSES, Loss, find_loss
from onward.training.preparation.card import Card

CROSS_ENTROPY, BINARY, MSE, RANKING = "cross_entropy", "binary_cross_entropy", "mse", "margin_ranking"


@dataclass(frozen=True)
class Objective:
    """`name` is None until the data decides it. `options` are by the names of their flags."""

    name: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, card: Card, *, loss: str | None, **flags: Any) -> "Objective":
        """The flags, and else what the model was trained with. A model's file never names code to run."""
        given = {key: value for key, value in flags.items() if value is not None}
        if loss is None:
            return cls(card.loss, card.loss_options | given) if card.loss in LOSSES else cls(None, given)
        if is_python(loss):
            return cls(loss, given)
        kind = type(find_loss(loss))
        return cls(next(name for name, known in LOSSES.items() if type(known) is kind), given)

    def reading(self, stored: DataInfo | None) -> dict[str, Any]:
        """The fields of a `Request` that say what a file's target holds."""
        targets: Targets | None = None
        if self.name in LOSSES:
            targets = "labels" if self.name == CROSS_ENTROPY else "values"
        elif stored:
            targets = "labels" if stored.classes else "values"
        own_loss = self.name is not None and self.name not in LOSSES
        return {
            "targets": targets,
            "ignored": self.options.get("ignore_index", IGNORED),
            "own_loss": own_loss,
        }

    def decided(self, info: DataInfo, width: int | None) -> "Objective":
        """`width` is that of the model's output, if it is known."""
        if self.name in LOSSES and self.name != CROSS_ENTROPY and (info.classes or 0) > 2 and width != 1:
            raise OnwardError(
                f"The data has labels of {info.classes} classes, and the loss {self.name} needs a number for "
                f"each output. Use {CROSS_ENTROPY}, or save such numbers as y in a .npz file."
            )
        if self.name:
            return self
        if info.multi_label:
            return replace(self, name=BINARY)
        if info.classes is None or (width == 1 and info.classes > 2):
            return replace(self, name=MSE)
        return replace(self, name=BINARY if width == 1 else CROSS_ENTROPY)

    def sizing(self, data: Dataset) -> DataInfo:
        """The description from which a new model gets the outputs that this loss needs."""
        target = data.train.target
        if self.name == RANKING:
            return replace(data.info, classes=None, target_size=2)
        if self.name == BINARY and data.info.classes == 2 and target is not None:
            return replace(data.info, classes=None, target_size=np.size(target[0]))
        return data.info

    def on(self, card: Card) -> Card:
        known = self.name in LOSSES
        return replace(
            card, loss=self.name if known else None, loss_options=dict(self.options) if known else {}
        )

    def make(self) -> Loss:
        assert self.name is not None
        kind: Any = type(LOSSES[self.name]) if self.name in LOSSES else None
        options = {"weight" if key == "class_weights" else key: value for key, value in self.options.items()}
        taken = inspect.signature(kind).parameters if kind else {}
        for flag, key in zip(self.options, options, strict=True):
            if key not in taken:
                warn_unused(flag, f"the loss {self.name}")
        if kind is None:
            return find_function(self.name)
        try:
            loss: Loss = kind(**{key: value for key, value in options.items() if key in taken})
        except (TypeError, ValueError) as error:
            raise OnwardError(
                f"The model's stored loss options are damaged ({error}). Give --loss."
            ) from None
        return loss


def answer_of(card: Card, width: int | None, *, names_classes: bool) -> Answer:
    """A model that does not say what it was trained for is taken for a classifier if its output is a row."""
    if card.loss == BINARY:
        return "classes" if width == 1 or (card.info and card.info.target_size == 1) else "decisions"
    if card.loss:
        return "classes" if card.loss == CROSS_ENTROPY else "values"
    if card.info:
        return "classes" if card.info.classes else "values"
    return "classes" if names_classes or (width or 0) > 1 else "values"


def warn_unused(flag: str, subject: str) -> None:
    warnings.warn(f"--{flag.replace('_', '-')} has no effect with {subject}.", OnwardWarning, stacklevel=2)
