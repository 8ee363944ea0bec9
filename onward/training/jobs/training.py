"""`onward train` and `onward compile`: from names and flags to a trainer with its data."""

import itertools
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onward.data import Dataset, count_batches
from onward.data.samples import Batch
from onward.errors import DataError, OnwardError, OnwardWarning, ShapeError
from onward.frontend.imported.model import ImportedModel
from onward.frontend.imported.pretrained import is_pretrained, moving_statistics
from onward.frontend.nn.module import Module
from onward.frontend.optim import FineTune
from onward.passes import dumping_passes
from onward.runtime import current_world
from onward.training.display import plain_console
from onward.training.evaluation import check_fit
from onward.training.fit import fit
from onward.training.jobs import fine_tuning, summary
from onward.training.jobs.card import Card
from onward.training.jobs.convention import Convention
from onward.training.jobs.needs import output_width
from onward.training.jobs.objective import CROSS_ENTROPY, Objective, warn_unused
from onward.training.jobs.optimizing import Scheduling, make_optimizer
from onward.training.jobs.profile import report, time_steps
from onward.training.jobs.sources import (
    ModelSource,
    Reading,
    fitted,
    has_open_size,
    hold_out,
)
from onward.training.plan import Plan
from onward.training.run_folder import MODEL_FILE, REPORT_FILE, WEIGHTS_FILE, RunFolder
from onward.training.trainer import Trainer

_RUNS = Path("runs")


@dataclass(frozen=True)
class Job:
    name: str
    trainer: Trainer
    data: Dataset
    card: Card
    batch_size: int
    epochs: int
    summary: list[tuple[str, str]]
    folder: Path
    old_guesses: bool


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
    allow_recipe: bool = False,
    out: Path | None = None,
    resume: bool = False,
) -> Job:
    """With `allow_recipe`, a pretrained file gets the recipe for fine-tuning."""
    objective, world = Objective.of(source.card, **loss), current_world()

    if val is not None and val_split is not None:
        warn_unused("val_split", "--val")

    def read(reading: Reading, *, recipe: bool) -> tuple[Dataset, Reading]:
        own = fine_tuning.with_files_beside(source, data_name, reading, recipe=recipe)
        data = source.read(data_name, own, augment=augment, **objective.reading(None))
        if val is not None:
            # The file of a .npy's labels cannot serve two, so the held-out one is found by its name.
            alike = replace(own, label=None) if val.lower().endswith(".npy") else own
            other = source.read(val, alike, data.info, **objective.reading(data.info))
            data = replace(data, val=other.val or other.train)
        elif val_split is not None:
            data = hold_out(data, val_split, source.card.info)
        return data, own

    recipe = allow_recipe and source._loaded is not None and bool(is_pretrained(source._loaded))
    data, used = read(reading, recipe=recipe)
    name = f"{source.name}-{data.name}"
    folder = out or Path(world.on_rank_zero(lambda: str(_default_folder(name, resume=resume))))
    begun = world.on_rank_zero(RunFolder(folder).checkpoints.facts) if resume else None
    if allow_recipe and begun and recipe != (begun["identity"]["optimizer"] == FineTune.__name__):
        recipe = not recipe
        data, used = read(reading, recipe=recipe)
    # Checkpoints from before the present guesses have no notes.
    if begun and ("notes" not in begun or begun["notes"].get("old_guesses")):
        today, (data, used) = data.info, read(replace(reading, old_guesses=True), recipe=recipe)
        if data.info != today:
            message = "The run goes on reading dates, codes and labels as the Onward that began it did."
            warnings.warn(message, OnwardWarning, stacklevel=2)

    rule = make_optimizer(None if recipe else source.defaults_for(data_name), **optimizer)
    model = source.build(objective.sizing(data), used)
    objective = objective.decided(data.info, output_width(model))
    card = objective.on(source.card_for(data.info, used))
    prepare = partial(fitted, model=model, origin=data_name, images=data.info.kind == "image")
    if objective.name == CROSS_ENTROPY:
        _check_classes(model, data)
    for statistic in moving_statistics(model) if recipe else ():
        statistic.frozen = True  # `fit` would, but the summary and the probe come first
    trainer, feeding = Trainer(model, objective.make(), rule, **engine), None
    if recipe and data.info.kind == "image":
        with _pointing_to_image_size(model, data):
            convention, reason = fine_tuning.choose_convention(
                source,
                trainer,
                card,
                lambda each: prepare(data.train, card=each),
                begun and begun.get("notes"),
            )
        card, feeding = replace(card, **vars(convention)), f"{convention}: {reason}"
    ready = replace(
        data,
        train=prepare(data.train, card=card),
        val=data.val and prepare(data.val, card=card, origin=val or data_name),
    )
    batch_size = batch_size or (fine_tuning.BATCH_SIZE if recipe else source.defaults[0].batch_size)
    epochs = epochs or (
        fine_tuning.TEXT_EPOCHS if recipe and data.info.kind == "text" else source.defaults[0].epochs
    )
    lines = [
        *summary.of_model(source.name, model),
        *summary.of_data(data, ready),
        *([("pixels", feeding)] if feeding else []),
        *([("tokens", f"from {used.tokenizer}")] if used.tokenizer != reading.tokenizer else []),
        summary.of_step(trainer, str(objective.name), batch_size),
    ]
    return Job(name, trainer, ready, card, batch_size, epochs, lines, folder, used.old_guesses)


def train(
    job: Job,
    scheduling: Scheduling,
    *,
    quiet: bool,
    profile: bool = False,
    dump_passes: Path | None = None,
    **options: Any,
) -> None:
    """`options` are the rest of a `Plan`."""
    trainer, world, folder, card = job.trainer, job.trainer._world, job.folder, job.card
    if (profile or dump_passes) and trainer._kernels is not None:
        raise OnwardError("--profile and --dump-passes show a compiled step. Leave out --no-graph.")
    updates = count_batches(len(job.data.train), job.batch_size * trainer._accumulate, world.world_size)
    trainer.optimizer.schedule = scheduling.make(trainer.optimizer, job.epochs, updates)
    plan = Plan(job.epochs, job.batch_size, shuffle=True, **options)
    console = plain_console(quiet=quiet or world.global_rank > 0)
    summary.show(console, [*job.summary, *summary.of_recipe(trainer.optimizer), ("out", str(folder))])
    notes = {"mean": card.mean, "std": card.std, "old_guesses": job.old_guesses}
    stored: dict[str, Any] = {"metadata": card.to_metadata(), "notes": notes}
    with (
        _pointing_to_image_size(trainer.model, job.data),
        dumping_passes(None if world.global_rank else dump_passes),
    ):
        fit(trainer, job.data, None, plan, folder, verbose=not quiet, about=job.name, **stored)
    console.print(f"The curves are in {folder / REPORT_FILE}.")
    if (folder / WEIGHTS_FILE).exists() and not (folder / MODEL_FILE).exists():
        console.print(f"Wrote {folder / WEIGHTS_FILE}. Give it to other commands with --weights.")
    else:
        console.print(
            f"Wrote {folder / MODEL_FILE}. Use it with: onward predict {shlex.quote(str(folder))} DATA"
        )
    if job.data.info.kind == "image" and (card.mean or card.std):
        console.print(f"Other runtimes must feed it {Convention(card.mean, card.std)}.")
    if profile:  # last, as its steps change the weights
        timings, steps = time_steps(trainer, _first_batch(job))
        world.on_rank_zero(lambda: report(plain_console(), timings, steps, folder))


def compile_step(job: Job, out: Path | None) -> None:
    folder, rows = out or Path(f"{_plain(job.name)}-step"), job.data.train
    check_fit(job.trainer, rows, job.batch_size)
    batch = _first_batch(job)
    job.trainer.export_step(folder, batch.inputs, batch.target)
    console = plain_console()
    summary.show(console, job.summary)
    console.print(f"Wrote {folder / 'step.onnx'} and {folder / 'state.safetensors'}.")


@contextmanager
def _pointing_to_image_size(model: Module, data: Dataset) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        if data.info.kind != "image" or not has_open_size(model):
            raise
        raise ShapeError(
            f"{str(error).rstrip('.')}. If the model needs images of another size, give --image-size."
        ) from None


def _first_batch(job: Job) -> Batch:
    return job.data.train.take(np.arange(job.batch_size) % len(job.data.train))


def _check_classes(model: Module, data: Dataset) -> None:
    target, classes, width = data.train.target, data.info.classes, output_width(model)
    if not classes or target is None:
        return
    has_own_labels = isinstance(model, ImportedModel) and model._file.labels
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
    folders = (_RUNS / (_plain(name) + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    latest = None
    while (folder := next(folders)).exists():
        latest = folder
    return latest if resume and latest else folder


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)
