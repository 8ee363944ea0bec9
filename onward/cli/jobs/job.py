"""From names and flags to a trainer with its data."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.cli.jobs import defaults, summary
from onward.cli.jobs.objective import CROSS_ENTROPY, Objective, warn_unused
from onward.cli.jobs.optimizing import make_optimizer
from onward.cli.jobs.sources import ModelSource, Reading
from onward.data import Dataset
from onward.data.load import form_of, name_of
from onward.errors import DataError, OnwardWarning, ShapeError
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.pretrained import is_pretrained, moving_statistics
from onward.frontend.nn.module import Module
from onward.runtime import current_world
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.preparation.card import Card
from onward.training.preparation.fitting import fitted, has_open_size
from onward.training.preparation.image_config import Convention
from onward.training.preparation.needs import output_width
from onward.training.preparation.splits import hold_out
from onward.training.recipe.convention import with_convention
from onward.training.trainer import Trainer, stepper_of

_RUNS = Path("runs")


@dataclass(frozen=True)
class Job:
    name: str
    trainer: Trainer
    data: Dataset
    card: Card
    batch_size: int
    epochs: int
    summary: list[summary.Line]
    folder: Path
    notes: dict[str, Any]  # the choices that a resumed run must make again


def set_up(
    source: ModelSource,
    data_name: str,
    reading: Reading,
    *,
    loss: Mapping[str, Any],
    optimizer: Mapping[str, Any],
    engine: Mapping[str, Any],
    batch_size: int | None,
    epochs: int | None = None,
    augment: bool | None = False,
    val: str | None = None,
    val_split: float | None = None,
    automatic: bool = False,
    out: Path | None = None,
    resume: bool = False,
) -> Job:
    """With `automatic`, a pretrained file gets the recipe, and the batch size follows the data."""
    objective = Objective.of(source.card, **loss)
    if val is not None and val_split is not None:
        warn_unused("val_split", "--val")

    name, world = f"{source.name}-{name_of(data_name)}", current_world()
    folder = out or Path(world.on_rank_zero(lambda: str(_default_folder(name, resume=resume))))
    notes = RunFolder(folder).notes(world) if resume else {}
    file = source._loaded
    # `automatic` allows no other optimizer to be named than the recipe's.
    pretrained = file is not None and bool((automatic and optimizer["optimizer"]) or is_pretrained(file))
    recipe = automatic and file is not None and notes.get("recipe", pretrained)
    used = replace(reading, old_guesses=notes.get("old_guesses", False))
    if pretrained:
        used = defaults.with_files_beside(source, data_name, used, recipe=recipe)
    data = source.read(data_name, used, augment=augment, **objective.reading(None))
    if val is not None:
        # The file of a .npy's labels cannot serve two, so the held-out one is found by its name.
        alike = replace(used, label=None) if val.lower().endswith(".npy") else used
        other = source.read(val, alike, data.info, **objective.reading(data.info))
        data = replace(data, val=other.val or other.train)
    elif val_split is not None:
        data = hold_out(data, val_split, source.card.info)

    rule = make_optimizer(None if recipe else source.defaults_for(data_name), **optimizer)
    model = source.build(objective.sizing(data), used)
    objective = objective.decided(data.info, output_width(model))
    card = objective.on(source.card_for(data.info, used))
    for statistic in moving_statistics(model) if recipe else ():
        statistic.frozen = True  # `fit` would, but the summary and the probe come first
    trainer, images, found = Trainer(model, objective.make(), rule, **engine), data.info.kind == "image", []
    if recipe and images and (card.mean or card.std or source.card.info):
        reason = "as the flags say" if reading.mean or reading.std else "as it was trained"
        found.append(("pixels", f"{Convention(card.mean, card.std)}: {reason}"))
    elif recipe and images:
        with pointing_to_image_size(model, data):
            card, line = with_convention(stepper_of(trainer), data.train, card, data_name, notes)
        found.append(("pixels", line))
    if used.old_guesses and data.info.table:
        found.append(("note", "dates, codes and labels are read as the Onward that began this run did"))
    if used.tokenizer != reading.tokenizer:
        found.append(("tokens", f"from {used.tokenizer}"))
    ready = replace(
        data,
        train=fitted(data.train, model, card, data_name, images=images),
        val=data.val and fitted(data.val, model, card, val or data_name, images=images),
    )
    if objective.name == CROSS_ENTROPY:
        _check_classes(model, data)
    may_shrink = notes.get("may_shrink", automatic and form_of(data_name) != "built-in")
    batch_size = batch_size or defaults.batch_size_for(source, data, recipe=recipe, may_shrink=may_shrink)
    epochs = epochs or defaults.epochs_for(source, data, recipe=recipe)
    step = summary.of_step(trainer, str(objective.name), batch_size)
    lines = [*summary.of_model(source.name, model), *summary.of_data(data, ready), *found, step]
    notes = {"recipe": recipe, "old_guesses": used.old_guesses, "may_shrink": may_shrink}
    notes |= {"mean": card.mean, "std": card.std}
    return Job(name, trainer, ready, card, batch_size, epochs, lines, folder, notes)


@contextmanager
def pointing_to_image_size(model: Module, data: Dataset) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        if data.info.kind != "image" or not has_open_size(model):
            raise
        raise ShapeError(
            f"{str(error).rstrip('.')}. If the model needs images of another size, give --image-size."
        ) from None


def _check_classes(model: Module, data: Dataset) -> None:
    target, classes, width = data.train.target, data.info.classes, output_width(model)
    if not classes or target is None:
        return
    has_own_labels = isinstance(model, ImportedModel) and analysis_of(model).labels
    if width and width < classes and not has_own_labels:
        raise DataError(
            f"{data.name} has labels up to {classes - 1}, but the model's end at {width - 1}. "
            f"Give it a new head with --classes {classes}."
        )
    if width and width > classes:
        message = (
            f"The model has {width} classes and the data {classes}. For a new head, give --classes {classes}."
        )
        warnings.warn(message, OnwardWarning, stacklevel=2)
    if len(target) > 1 and target.min() == target.max():
        warnings.warn(f"Every training row has the label {target.min()}.", OnwardWarning, stacklevel=2)


def _default_folder(name: str, *, resume: bool) -> Path:
    """A new one, or with `resume` the latest of this name."""
    folders = (
        _RUNS / (plain_name(name) + (f"-{number}" if number > 1 else "")) for number in itertools.count(1)
    )
    latest = None
    while (folder := next(folders)).exists():
        latest = folder
    return latest if resume and latest else folder


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)
