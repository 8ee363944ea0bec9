"""What a trained model carries in its metadata, so that later commands prepare data as training did."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from onward.data import DataInfo
from onward.errors import ModelError
from onward.frontend.imported.files.metadata import DATA_INFO_KEY, TRAINING_KEY
from onward.training.preparation.needs import without_labels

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

    def with_other_output(self, classes: int | None) -> "Card":
        """For a model that was cut or got a new head: only what concerns its input still holds."""
        info = self.info and replace(without_labels(self.info), classes=classes, multi_label=False)
        return replace(self, info=info, loss=None, loss_options={})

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
            loss, size = stored["loss"], stored["image_size"]
            return cls(info, loss and str(loss), dict(stored["loss_options"]), mean, std, size and int(size))
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(
                f"The model's metadata {TRAINING_KEY!r} is damaged ({error!r}). Export it again."
            ) from None
