"""The model card: metadata with which later commands prepare data and read outputs as training did."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from onward.data import DataInfo
from onward.errors import ModelError
from onward.frontend.imported.files.metadata import DATA_INFO_KEY, TRAINING_KEY
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.losses import LOSSES, Loss
from onward.frontend.nn.module import Module

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Card:
    info: DataInfo | None = None
    loss: str | None = None
    loss_options: dict[str, Any] = field(default_factory=dict)
    # What is done to the data before it reaches the model:
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    image_size: int | None = None
    task: str | None = None  # absent from older files, where the loss and the data imply it
    task_options: dict[str, Any] = field(default_factory=dict)  # JSON that only the task reads

    def with_other_output(self, classes: int | None) -> "Card":
        """After a cut or a new head, only the facts about the input still hold."""
        info = self.info and replace(without_labels(self.info), classes=classes, multi_label=False)
        return replace(self, info=info, task=None, loss=None, loss_options={}, task_options={})

    def to_metadata(self) -> dict[str, str]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "info"}
        info = {DATA_INFO_KEY: self.info.to_json()} if self.info else {}
        return info | {TRAINING_KEY: json.dumps({"version": _FORMAT_VERSION, **own})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Card":
        info = DataInfo.from_json(metadata[DATA_INFO_KEY]) if DATA_INFO_KEY in metadata else None
        if TRAINING_KEY not in metadata:
            return cls(info)
        try:
            stored = json.loads(metadata[TRAINING_KEY])
            if stored["version"] != _FORMAT_VERSION:
                raise ModelError(
                    f"The model's metadata {TRAINING_KEY!r} has format {stored['version']!r}, and this "
                    f"Onward reads format {_FORMAT_VERSION}. Upgrade Onward."
                )
            mean, std = (tuple(map(float, stored[key])) if stored[key] else None for key in ("mean", "std"))
            loss, size, task = stored["loss"], stored["image_size"], stored.get("task")
            options, own = dict(stored["loss_options"]), dict(stored.get("task_options", {}))
            loss, size, task = loss and str(loss), size and int(size), task and str(task)
            return cls(info, loss, options, mean, std, size, task, own)
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(
                f"The model's metadata {TRAINING_KEY!r} is corrupt ({error!r}). Export it again."
            ) from None


def card_of(model: Module) -> Card:
    if not isinstance(model, ImportedModel):
        return Card()
    return Card.from_metadata(analysis_of(model).original.metadata_props)


def loss_name(loss: Loss) -> str | None:
    """The name under which a built-in loss is stored."""
    return next((name for name, known in LOSSES.items() if type(known) is type(loss)), None)


def without_labels(info: DataInfo) -> DataInfo:
    table = info.table and replace(info.table, labels=(), label_set=None)
    return replace(info, classes=None, class_names=None, table=table, masks=None)
