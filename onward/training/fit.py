"""Sets up the loop of `Trainer.fit`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from onward.data import Dataset, Samples
from onward.errors import DataError, OnwardError
from onward.frontend.optim import FineTune
from onward.training.agreement import require_same
from onward.training.display import Display, plain_console
from onward.training.evaluation import check_fit, feed_for_scoring, inference_batch_size
from onward.training.feeds import BatchFeed, Feed, RowFeed, rows_or_batches
from onward.training.loop import Loop
from onward.training.plan import Plan
from onward.training.preparation.stored import note_training
from onward.training.progress import Metrics
from onward.training.recipe import fine_tuning
from onward.training.recipe.convention import store_convention
from onward.training.report import Report, describe_run
from onward.training.run import Run
from onward.training.run_folder import RunFolder

if TYPE_CHECKING:
    from onward.training.trainer import Trainer


def fit(
    trainer: Trainer,
    data: Any,
    val: Any,
    plan: Plan,
    out: str | os.PathLike[str] | None,
    *,
    verbose: bool,
    metadata: Mapping[str, str] | None = None,
    about: str | None = None,
    notes: Mapping[str, Any] | None = None,
) -> list[Metrics]:
    """`about` names the model and the data in the report. `notes` go into each checkpoint."""
    for option in ("resume", "tensorboard"):
        if getattr(plan, option) and out is None:
            raise OnwardError(f"`{option}` needs `out`, the folder of the run.")
    given = data
    if isinstance(data, Dataset):
        data, val = data.train, data.val if val is None else val
    if isinstance(val, Dataset):
        val = val.val or val.train
    if plan.epochs > 1 and (isinstance(data, Iterator) or isinstance(val, Iterator)):
        raise DataError("An iterator is used up by one epoch. Give a list or a loader, or set epochs=1.")

    trainer.flush()
    quiet = not verbose or trainer._world.global_rank > 0
    if isinstance(trainer.optimizer, FineTune) and isinstance(data, Samples):
        earlier = RunFolder(out).notes(trainer._world) if out is not None and plan.resume else {}
        notes = store_convention(trainer, data, earlier, plain_console(quiet=quiet).print) or notes
    train, held_out = _feeds(trainer, data, val, plan)
    if metadata is None:
        info = given.info if isinstance(given, Dataset) else None
        metadata = note_training(trainer.model, info, trainer._tracer.loss)
    if trainer._ranks:
        facts = {"the data": train.describe(), "the held-out data": held_out and held_out.describe()}
        settings = {name: str(value) for name, value in vars(plan).items()}
        require_same(trainer._world, facts | settings | {"having a folder to write to": out is not None})
    run = None
    if out is not None:
        folder = RunFolder(out)
        subject = describe_run(folder.path.resolve().name, about, trainer, given, (train, held_out), plan)
        report = Report(folder, subject, plan)
        run = Run(trainer, folder, train, _settings(trainer, plan), metadata, report, notes or {})
    display = Display(plan.epochs, train.length, quiet=quiet)
    loop = Loop(trainer, train, held_out, plan, run, display)
    if not isinstance(trainer.optimizer, FineTune):
        return loop.run(lambda _: nullcontext())
    rereadable = not isinstance(data, Iterator)
    return loop.run(partial(fine_tuning, trainer, train, plan, rereadable=rereadable, say=display.say))


def _feeds(trainer: Trainer, data: Any, val: Any, plan: Plan) -> tuple[Feed, Feed | None]:
    data = rows_or_batches(data, trainer.model)
    val = None if val is None else rows_or_batches(val, trainer.model)
    splits = [rows for rows in (val, data) if isinstance(rows, Samples)]
    for samples in splits:
        # At the batch size of the evaluation, which then needs no compilation of its own.
        check_fit(trainer, samples, inference_batch_size(splits[0], trainer._world.world_size))
    held_out = None if val is None else feed_for_scoring(trainer, val)
    if not isinstance(data, Samples):
        return BatchFeed(data, trainer._world, hold=True), held_out
    seed = int(trainer._state.seed.numpy()) if plan.shuffle else None
    return RowFeed(data, plan.batch_size, trainer._world, seed), held_out


def _settings(trainer: Trainer, plan: Plan) -> dict[str, Any]:
    """Functions are left out, as their text is an address."""
    options = {**vars(trainer.optimizer), "loss_function": trainer._tracer.loss}
    named = {key: repr(value) for key, value in options.items() if " at 0x" not in repr(value)}
    return {
        "number_of_rows_per_update": int(plan.batch_size) * trainer._accumulate * trainer._world.world_size,
        "precision": trainer._tracer.precision.dtype.name,
        **{key: value for key, value in named.items() if not key.startswith("_")},
    }
