"""`onward eval` and `onward predict`: a trained model on data."""

import json
import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import rich.table
from rich.text import Text

from onward.backends import BackendChoice, find_device
from onward.cli.jobs.objective import Preferences
from onward.cli.jobs.sources import ModelSource
from onward.cli.options import EvalOptions, InferenceOptions, ModelOptions, PredictOptions
from onward.data.load import form_of
from onward.errors import OnwardError, printable
from onward.frontend.imported.files.saving import writing
from onward.frontend.optim import SGD
from onward.runtime import count_threads, current_world
from onward.tasks import find_task, infer_task
from onward.tasks.answers import Predictor, Table, write_csv
from onward.tasks.language_model import LanguageModel, generates
from onward.tasks.regress import Regress, predict_numbers
from onward.tasks.task import Prediction, Task
from onward.training import evaluation
from onward.training.display import plain_console
from onward.training.evaluation import inference_batch_size
from onward.training.metrics import ACCURACY
from onward.training.preparation.card import Card
from onward.training.preparation.needs import output_width
from onward.training.preparation.splits import split_as_in_training
from onward.training.trainer import Trainer, stepper_of

_ROWS_SHOWN, _COLUMNS_SHOWN = 20, 8


def evaluate(options: EvalOptions) -> None:
    source, reading, device = _open_trained(options), options.reading, options.device
    stored, preferences = source.card.info, Preferences.of(source.card, options.task, options.loss)
    # --limit counts the rows that are scored, but the split of training is found only with all its rows.
    limit = reading.limit and reading.limit + (stored.split.rows if stored and stored.split else 0)
    files = source.data(
        options.data,
        preferences.request(replace(source.request(), limit=limit, finds_label_sets=True), stored),
    )
    task, whole = preferences.read(files)
    data = split_as_in_training(whole, stored)
    model = source.build(task.model_info(data, preferences.loss))
    objective = preferences.decide(files, stored or data.info, output_width(model))
    card = source.card_for(data.info, objective.task)
    rows = objective.task.prepare(data.val or data.train, model, card, options.data)
    rows = rows.head(reading.limit or len(rows))
    trainer = Trainer(
        objective.task.wrap(model.freeze(), card),  # frozen weights are not copied
        objective.make_loss(),
        SGD(),
        precision=options.precision,
        graph=options.graph,
        device=device.name,
        target=device.target,
        threads=device.threads,
    )
    metrics = objective.metrics(options.metrics, data.info)
    score = evaluation.evaluate(stepper_of(trainer), rows, options.batch_size, metrics, data.info)
    figures = {"loss": score.loss, "accuracy": score.accuracy, **score.metrics}
    skipped = len(data.train) if data.val and not whole.val else 0
    if options.as_json:
        result = {"rows": len(rows)} | {k: v if math.isfinite(v or 0) else None for k, v in figures.items()}
        line = json.dumps(result | {"training_rows_left_out": skipped} if skipped else result)
    else:
        shown = {m.name: m.format(v) for m in (ACCURACY, *metrics) if (v := figures.get(m.name)) is not None}
        line = ", ".join([f"loss {score.loss:.4f}", *(f"{name} {text}" for name, text in shown.items())])
        line += f" on {len(rows):,}{' held-out' if data.val else ''} rows"
        line += f", without the {skipped:,} that the model was trained on" if skipped else ""
    plain_console(quiet=current_world().global_rank > 0).print(line)


def predict(options: PredictOptions) -> None:
    source, reading, device, out = _open_trained(options), options.reading, options.device, options.out
    if out and out.exists() and Path(options.data).exists() and out.samefile(options.data):
        raise OnwardError(f"{out} is the data itself. Choose another name for the answers.")
    files = source.data(options.data, replace(source.request(), labelled=False))
    task = _known_task(source.card, options)
    if task is None and generates(files) and form_of(options.data) != "arrays":
        task = LanguageModel()
    if isinstance(task, LanguageModel) and (options.weights or options.raw):
        raise OnwardError(
            "A language model answers with text, from its file as it is. Leave out --weights and --raw."
        )
    choice = BackendChoice(device.target, find_device(device.name), count_threads(device.threads))
    if task and not options.raw:
        stored = source.card_for(source.card.info, task)
        build, sizes = partial(source.build, stored.info), (options.batch_size, options.max_new_tokens)
        if task.predict(Prediction(files, stored, build, choice, out, *sizes, partial(_deliver, task, out))):
            return
    # The tasks that `infer_task` can find all read their rows and write their answers alike.
    known = (task if task and not options.raw else Regress()).suffixes
    if out and out.suffix.lower() not in (*known, ".npy"):
        raise OnwardError(
            f"Cannot tell what to write into {out}. End its name in {', '.join(known)} or .npy."
        )
    rows, info, origins = (task or Regress()).read_unlabelled(files)
    if reading.limit:
        rows = rows.head(reading.limit)
    model = source.build(info)
    card = source.card if source.path else Card(info if info.classes else None)
    task = task or infer_task(card, output_width(model), names_classes=bool(getattr(model, "classes", None)))
    prepared = source.card_for(info, task)
    rows = task.prepare(rows, model, prepared, options.data)
    batch_size = options.batch_size or inference_batch_size(rows)
    predictor = Predictor(task.wrap(model, prepared), None if options.raw else card.info, choice, batch_size)
    if out and out.suffix.lower() == ".npy":
        with writing(out) as file:
            np.save(file, np.concatenate(list(predict_numbers(predictor, rows))))
        plain_console().print(f"Wrote {len(rows):,} answers to {out}.")
    else:
        task = Regress() if options.raw else task
        _deliver(task, out, task.answers(predictor, rows).numbered(origins), len(rows))


def _deliver(task: Task, out: Path | None, answers: Table, count: int) -> None:
    if out is None:
        _show(answers, count)
    else:
        task.write(answers, out)
        plain_console().print(f"Wrote {count:,} answers to {out}.")


def _open_trained(options: InferenceOptions) -> ModelSource:
    source = ModelSource(options.model, ModelOptions(weights=options.weights), options.reading)
    if source.builtin and not options.weights:
        raise OnwardError(
            f"{source.builtin} has no trained weights. Give a run's folder, its model.onnx, or --weights."
        )
    source.use_files_beside(options.data, fine_tunes=False)
    return source


def _known_task(card: Card, options: PredictOptions) -> Task | None:
    """The task that the user names, or else the one that the model has stored."""
    task = find_task(known) if (known := options.task or card.task) else None
    if task and card.loss and card.loss not in task.losses and not options.raw:
        raise OnwardError(
            f"The model was trained with {card.loss}, so its output does not fit the task {task.name}. "
            "Leave out --task, or give --raw for the output as it is."
        )
    return task


def _show(table: Table, count: int) -> None:
    """Shows the first rows on a terminal. Anything else gets all of them as CSV."""
    if not sys.stdout.isatty():
        write_csv(table, sys.stdout)
        return
    rows = (row[:_COLUMNS_SHOWN] for row in islice(table.rows, _ROWS_SHOWN))
    console = plain_console()
    console.print(grid(table.header[:_COLUMNS_SHOWN], rows), soft_wrap=False)
    if count > _ROWS_SHOWN or len(table.header) > _COLUMNS_SHOWN:
        console.print(f"This is a part of {count:,} rows. Write them all with --out FILE.csv, or pipe them.")


def grid(header: list[str], rows: Iterable[Iterable[Any]]) -> rich.table.Table:
    """A table for the terminal, in which the user's text is never read as markup."""
    columns = (rich.table.Column(Text(printable(name)), overflow="fold") for name in header)
    table = rich.table.Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table
