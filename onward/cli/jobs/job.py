"""Turns the options of `train` and `compile` into a trainer with its data."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.cli.jobs import summary
from onward.cli.jobs.objective import Preferences, warn_unused
from onward.cli.jobs.optimizing import make_optimizer
from onward.cli.jobs.sources import ModelSource
from onward.cli.options import RunOptions, SplitOptions, StepOptions, TrainOptions
from onward.data import Dataset
from onward.data.load import form_of, name_of
from onward.errors import ShapeError
from onward.frontend.imported.pretrained import moving_statistics
from onward.frontend.losses import Loss
from onward.frontend.nn.module import Module
from onward.frontend.optim import Optimizer
from onward.runtime import current_world
from onward.tasks.task import DataSource, Task
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.metrics import Metric
from onward.training.preparation.bucketing import bucketed
from onward.training.preparation.card import Card
from onward.training.preparation.folder import Files
from onward.training.preparation.image_config import Convention
from onward.training.preparation.inputs import has_open_size
from onward.training.preparation.needs import output_width
from onward.training.preparation.splits import hold_out
from onward.training.recipe.convention import with_convention
from onward.training.trainer import Trainer, stepper_of

_RUNS = Path("runs")
_SMALLEST_BATCH, _UPDATES_PER_EPOCH = 8, 16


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
    notes: dict[str, Any]  # stored in each checkpoint, so that a resumed run makes the same choices
    pretrained: bool | None  # None leaves the test to `fit`
    metrics: tuple[Metric, ...]
    companions: Files  # written beside the model
    task: Task


def set_up(options: TrainOptions, *, automatic: bool) -> Job:
    """With `automatic`, a pretrained file gets the fine-tuning recipe and the batch size follows the data."""
    step = options.step
    source = ModelSource(step.model, step.tuning, step.reading, step.seed)
    preferences = Preferences.of(source.card, step.task, step.loss)
    name = f"{source.name}-{name_of(step.data)}"
    folder = _run_folder(name, options.run)
    notes = _choices(source, step, folder if options.run.resume else None, automatic=automatic)

    source.use_files_beside(step.data, fine_tunes=notes["recipe"])
    request = replace(
        source.request(),
        augment=options.splits.augment,
        old_guesses=notes["old_guesses"],
        augments_photos=notes["augments"],
        finds_label_sets=notes["label_sets"],
    )
    files = source.data(step.data, preferences.request(request))
    task, data = _read_splits(files, preferences, options.splits)

    model = source.build_for(task, data, preferences.loss)
    objective = preferences.decide(files, data.info, output_width(model))
    task, card = objective.task, objective.stored_in(source.card_for(data.info, objective.task))
    recipes = task.recipes(source.builtin, data.info, fine_tunes=notes["recipe"])
    optimizer = make_optimizer(step.optimizer, recipes)
    trainer = _make_trainer(task.wrap(model, card), objective.make_loss(), optimizer, options)
    found = list(summary.of_reading(data, files.request, request.tokenizer != step.reading.tokenizer))
    if notes["recipe"]:
        for statistic in moving_statistics(model):
            statistic.frozen = True  # `fit` would do it, but the summary and the probe come first
    if notes["recipe"] and data.info.kind == "image":
        if card.mean or card.std or source.card.info:
            reason = "as the flags say" if step.reading.mean or step.reading.std else "as it was trained"
            line = f"{Convention(card.mean, card.std)}: {reason}"
        else:
            with suggesting_image_size(model, data):
                card, line = with_convention(stepper_of(trainer), data.train, card, step.data, notes)
        found.insert(0, ("pixels", line))

    train = task.prepare(data.train, model, card, step.data)
    val = data.val and task.prepare(data.val, model, card, options.splits.val or step.data)
    if notes["buckets"] and data.info.tokenizer and train.target is not None:
        train = bucketed(train, trainer.model)
    ready = replace(data, train=train, val=val)
    task.check_model(model, data, objective.loss)
    size = step.batch_size or recipes[0].batch_size
    if not step.batch_size and source.builtin and notes["may_shrink"]:
        size = _shrunk_batch_size(size, len(train))
    lines = [*summary.of_model(source.name, model), *summary.of_data(data, ready), *found]
    lines += summary.of_step(trainer, objective, size)
    notes |= {"mean": card.mean, "std": card.std, "augments": train.is_augmented}
    epochs = options.epochs or recipes[0].epochs
    pretrained = source.is_pretrained if automatic and not step.tuning.weights else None
    metrics = objective.metrics(options.metrics, data.info)
    companions = source.companions(task, card)
    return Job(
        name, trainer, ready, card, size, epochs, lines, folder, notes, pretrained, metrics, companions, task
    )


def _run_folder(name: str, run: RunOptions) -> Path:
    """Without --out it is a new folder in `runs`, or with --resume the latest of this name."""

    def find() -> str:
        folders = (_RUNS / (plain_name(name) + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
        latest = None
        while (folder := next(folders)).exists():
            latest = folder
        return str(latest if run.resume and latest else folder)

    return run.out or Path(current_world().on_rank_zero(find))


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)


def _choices(
    source: ModelSource, step: StepOptions, resumed: Path | None, *, automatic: bool
) -> dict[str, Any]:
    """What the run chooses by itself. A resumed run keeps the choices that it began with."""
    notes = {"old_guesses": False, "may_shrink": automatic and form_of(step.data) != "built-in"}
    earlier = RunFolder(resumed).notes(current_world()) if resumed else {}
    notes |= dict.fromkeys(("augments", "label_sets", "buckets"), not earlier) | earlier
    if not (automatic and source.path):
        notes["recipe"] = False
    elif "recipe" not in notes:
        # With `automatic`, the only optimizer that can have been named is the recipe's.
        notes["recipe"] = bool(step.optimizer.optimizer or source.is_pretrained)
    return notes


def _read_splits(files: DataSource, preferences: Preferences, splits: SplitOptions) -> tuple[Task, Dataset]:
    task, data = preferences.read(files)
    if splits.val is None:
        share = splits.val_split
        return task, data if share is None else hold_out(data, share, files.request.like)
    if splits.val_split is not None:
        warn_unused("val_split", "--val")
    # For a .npy file, --label names the file of the training labels. The held-out ones are found by name.
    label = () if splits.val.lower().endswith(".npy") else files.request.label
    request = replace(files.request, like=data.info, label=label, augment=False)
    request = preferences.request(request, data.info)
    _, other = preferences.read(replace(files, name=splits.val, request=request))
    return task, replace(data, val=other.val or other.train)


def _make_trainer(model: Module, loss: Loss, optimizer: Optimizer, options: TrainOptions) -> Trainer:
    step, device, ranks = options.step, options.device, options.ranks
    return Trainer(
        model,
        loss,
        optimizer,
        accumulate=options.accumulate,
        precision=step.precision,
        graph=options.graph,
        device=device.name,
        target=device.target,
        threads=device.threads,
        seed=step.seed,
        sequential=step.memory.sequential,
        recompute=step.memory.recompute,
        dist_option=ranks.dist_option,
        spars=ranks.spars,
        sync_batchnorm=ranks.sync_batchnorm,
        ema=options.ema,
    )


def _shrunk_batch_size(size: int, rows: int) -> int:
    """On few rows, a built-in model needs smaller batches to get enough updates."""
    while size > _SMALLEST_BATCH and rows < _UPDATES_PER_EPOCH * size:
        size //= 2
    return size


@contextmanager
def suggesting_image_size(model: Module, data: Dataset) -> Iterator[None]:
    """Adds a hint to the shape errors of a file that declares no image size."""
    try:
        yield
    except ShapeError as error:
        if data.info.kind != "image" or not has_open_size(model):
            raise
        raise ShapeError(
            f"{str(error).rstrip('.')}. If the model needs images of another size, give --image-size."
        ) from None
