"""The lines that say what is about to be trained."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from rich.console import Console

from onward.cli.jobs.objective import Objective
from onward.data import DATASETS, Dataset, Samples
from onward.data.augment import PhotoAugmentation
from onward.data.request import Request
from onward.data.tokenizer import MASK
from onward.errors import printable, warn
from onward.frontend.imported.analysis.findings import findings
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module
from onward.frontend.optim import FineTune, Optimizer
from onward.training.trainer import Trainer, stepper_of

Line = tuple[str, str]

_NAMES_SHOWN = 8


def show(console: Console, lines: Iterable[Line]) -> None:
    for title, text in lines:
        console.print(f"{title:9}{printable(text)}")


def of_model(name: str, model: Module) -> Iterator[Line]:
    parameters = dict(model.named_parameters())
    sizes = {key: math.prod(parameter.shape) for key, parameter in parameters.items()}
    training = [key for key, parameter in parameters.items() if not parameter.frozen]
    share = "all" if len(training) == len(sizes) else f"{sum(sizes[key] for key in training):,}"
    yield "model", f"{name}: {sum(sizes.values()):,} parameters, {share} trainable"
    if not isinstance(model, ImportedModel):
        return
    statistics = [w for w in analysis_of(model).weights if w.verdict.role == "statistic"]
    groups = {
        "trains": training,
        "frozen": [key for key, parameter in parameters.items() if parameter.frozen]
        + [w.name for w in statistics if not w.trains],
        "tracks": [w.name for w in statistics if w.trains],
        "fixed": [w.name for w in analysis_of(model).weights if w.verdict.role == "constant"],
    }
    yield from ((title, _first_names(names)) for title, names in groups.items() if names)
    for finding in findings(analysis_of(model)):
        warn(finding)


def of_data(data: Dataset, ready: Dataset) -> Iterator[Line]:
    held = f"{len(data.val):,}" if data.val else "none"
    shape = _row_shape(data.train)
    if data.train.target is None and data.info.tokenizer:
        shape = f"up to {shape.split()[0]} tokens"
    classes = f", {data.info.classes} classes" if data.info.classes else ""
    yield (
        "data",
        f"{data.name}: {len(data.train):,} rows of {shape}{classes}; {held} held out",
    )
    if (table := data.info.table) and table.labels:
        kinds = [c.name + (f" ({c.width} categories)" if c.kind == "category" else "") for c in table.columns]
        yield "columns", _first_names(kinds, "")
        read_as = "" if classes else ", each a yes or a no" if data.info.multi_label else ", as numbers"
        yield "label", _first_names([label.name for label in table.labels], "") + read_as
    if data.info.class_names and (table or data.name not in DATASETS):
        yield "classes", _first_names(data.info.class_names, "")
    if data.info.tokenizer and (cut := _share_truncated(data.train)) > 0.1:
        yield (
            "length",
            f"about {cut:.0%} of the texts are cut at {data.info.shape[0]} tokens; see --max-length",
        )
    if isinstance(data.train.augmentation, PhotoAugmentation):
        yield "augment", f"{data.train.augmentation}; see --no-augment"
    if _row_shape(ready.train) != _row_shape(data.train):
        yield "input", f"converted to {_row_shape(ready.train)}"


def of_reading(data: Dataset, request: Request, found_tokenizer: bool) -> Iterator[Line]:
    if request.old_guesses and data.info.table:
        yield "note", "dates, codes and labels are read as the Onward that began this run did"
    if found_tokenizer:
        yield "tokens", f"from {request.tokenizer}"


def of_step(trainer: Trainer, objective: Objective, batch_size: int) -> Iterator[Line]:
    yield "task", objective.task.name + (" (guessed; see --task)" if objective.is_guess else "")
    stepper, optimizer = stepper_of(trainer), trainer.optimizer
    batch = f"batch {batch_size}" + (f" x {stepper.accumulate} accumulated" if stepper.accumulate > 1 else "")
    place = str(stepper.jit.choice.backend)
    place += f", each of {trainer.world_size} ranks" if trainer.world_size > 1 else ""
    yield "step", f"{objective.loss}, {type(optimizer).__name__} at lr {optimizer.lr:g}, {batch} on {place}"


def of_recipe(optimizer: Optimizer, *, has_targets: bool) -> Iterator[Line]:
    if isinstance(optimizer, FineTune):
        schedule = optimizer.schedule or "warm-up and cosine decay"
        parts = f"AdamW at a rate relative to each weight; {schedule}; clipping at {optimizer.clip_norm:g}"
        yield (
            "recipe",
            f"for pretrained weights: {'the head first, then the body too. ' * has_targets}{parts}",
        )


def _row_shape(samples: Samples) -> str:
    return " and ".join(
        "x".join(map(str, a.shape[1:])) or "1" for a in samples.padded().take([0]).inputs.values()
    )


def _share_truncated(samples: Samples) -> float:
    mask = samples.take(np.linspace(0, len(samples) - 1, 256)).inputs.get(MASK)
    return 0 if mask is None else float(mask.all(axis=-1).mean())


def _first_names(names: Sequence[str], hint: str = " (`onward inspect --all` lists all)") -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more{hint}" if rest > 0 else "")
