"""`onward eval` and `onward predict`: a trained model on data."""

import io
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onward.cli.jobs import tables
from onward.cli.jobs.answers import Echo, as_table, run_model
from onward.cli.jobs.objective import MSE, Objective, answer_of
from onward.cli.jobs.sources import ModelSource, Reading
from onward.data import DataInfo, Dataset, Samples, read_texts
from onward.data.dataset import describe_text
from onward.data.load import form_of
from onward.data.schema import Column
from onward.data.text import decode_text, split_lines
from onward.data.tokenizer import TokenRows
from onward.data.unused import warn_unused
from onward.errors import DataError, OnwardError
from onward.frontend.imported.files.saving import writing
from onward.frontend.optim import SGD
from onward.ir import Array
from onward.runtime import current_world
from onward.training.display import plain_console
from onward.training.evaluation import inference_batch_size
from onward.training.preparation.fitting import fitted
from onward.training.preparation.needs import output_width
from onward.training.preparation.splits import split_as_in_training
from onward.training.trainer import Trainer

_WRITERS = {".csv": tables.write_csv, ".jsonl": tables.write_json_lines}


def evaluate(
    source: ModelSource,
    data_name: str,
    reading: Reading,
    *,
    loss: Mapping[str, Any],
    engine: Mapping[str, Any],
    batch_size: int | None,
    as_json: bool,
) -> None:
    source.require_trained()
    stored, objective = source.card.info, Objective.of(source.card, **loss)
    # --limit counts the rows that are scored, and a split is only found with all of its rows.
    limit = reading.limit and reading.limit + (stored.split.rows if stored and stored.split else 0)
    whole = source.read(data_name, replace(reading, limit=limit), augment=False, **objective.reading(stored))
    data = split_as_in_training(whole, stored)
    skipped = len(data.train) if data.val and not whole.val else 0
    model = source.build(objective.sizing(data), reading)
    objective = objective.decided(stored or data.info, output_width(model))
    card = source.card_for(data.info, reading)
    rows = fitted(data.val or data.train, model, card, data_name, images=data.info.kind == "image")
    rows = rows.head(reading.limit or len(rows))
    score = Trainer(model, objective.make(), SGD(), **engine).evaluate(rows, batch_size)
    console = plain_console(quiet=current_world().global_rank > 0)
    columns = _value_columns(data.info)
    known = objective.name == MSE and len(columns) == 1 and math.isfinite(score.loss)
    error = math.sqrt(score.loss) * columns[0].std if known else None
    if as_json:
        finite = score.loss if math.isfinite(score.loss) else None
        own = {} if error is None else {"rmse": error}
        own |= {"training_rows_left_out": skipped} if skipped else {}
        console.print(json.dumps({"rows": len(rows), "loss": finite, "accuracy": score.accuracy, **own}))
    else:
        accuracy = "" if score.accuracy is None else f", accuracy {score.accuracy:.2%}"
        accuracy += "" if error is None else f", root mean square error {error:.6g}"
        scored = f"{len(rows):,}{' held-out' if data.val else ''} rows"
        scored += f", without the {skipped:,} that the model was trained on" if skipped else ""
        console.print(f"loss {score.loss:.4f}{accuracy} on {scored}")


def predict(
    source: ModelSource,
    data_name: str,
    reading: Reading,
    *,
    out: Path | None,
    raw: bool,
    batch_size: int | None,
    engine: Mapping[str, Any],
) -> None:
    suffix = out.suffix.lower() if out else ""
    if out and suffix not in (*_WRITERS, ".npy"):
        raise OnwardError(f"Cannot tell what to write into {out}. End its name in .csv, .jsonl or .npy.")
    source.require_trained()
    rows, info, texts = _questions(data_name, source, reading)
    model = source.build(info, reading)
    rows = fitted(rows, model, source.card_for(info, reading), data_name, images=info.kind == "image")
    known = source.card if source.path else replace(source.card, info=info if info.classes else None)
    labels = (known.info and known.info.class_names) or getattr(model, "classes", None)
    answer = (
        "values"
        if raw or suffix == ".npy"
        else answer_of(known, output_width(model), names_classes=bool(labels))
    )
    size = batch_size or inference_batch_size(rows)
    outputs = run_model(model, rows, size, answer, **engine)
    columns = _value_columns(source.card.info) if not raw else ()
    outputs = (_in_own_units(output, columns) for output in outputs)
    names = [column.name for column in columns]
    if out is None:
        tables.show(as_table(outputs, answer, labels, texts, names), len(rows))
        return
    if out.exists() and Path(data_name).exists() and out.samefile(data_name):
        raise OnwardError(f"{out} is the data itself. Choose another name for the answers.")
    with writing(out) as file:
        if suffix == ".npy":
            np.save(file, np.concatenate(list(outputs)))
        else:
            text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
            _WRITERS[suffix](as_table(outputs, answer, labels, texts, names), text)
            text.detach()
    plain_console().print(f"Wrote {len(rows):,} answers to {out}.")


def _questions(name: str, source: ModelSource, reading: Reading) -> tuple[Samples, DataInfo, Echo | None]:
    """The rows, their description, and the texts or files that they were made from."""
    stored, form = source.card.info, form_of(name)
    is_text = form is None or (form != "built-in" and " " in name and not os.path.exists(name))  # noqa: PTH110
    request = source.request(reading)
    if is_text and (encoder := request.encoder):
        texts = _texts(name)[: reading.limit]
        info = describe_text(encoder, *((stored.classes, stored.class_names) if stored else ()))
        rows = Samples(TokenRows(encoder).add(texts).finish())
        warn_unused("plain text", None, Dataset(name, rows, None, info), request)
        return rows, info, Echo("text", texts)
    data = source.read(name, reading, augment=False, labelled=False)
    return data.val or data.train, data.info, Echo("file", data.files) if data.files else None


def _value_columns(info: DataInfo | None) -> Sequence[Column]:
    """The columns of numbers that the model was trained to give."""
    labels = info.table.labels if info and info.table and not info.class_names else ()
    return [label for label in labels if label.kind == "number"]


def _in_own_units(output: Array, columns: Sequence[Column]) -> Array:
    """In float64, with the digits that a float32 output of about 1 has."""
    if output.size != len(output) * len(columns) or all((c.mean, c.std) == (0, 1) for c in columns):
        return output
    scaled = output.reshape(len(output), -1).astype(np.float64).T
    values = [
        (numbers * column.std + column.mean).round(7 - math.floor(math.log10(column.std)))
        for numbers, column in zip(scaled, columns, strict=True)
    ]
    return np.stack(values, axis=1).reshape(output.shape)


def _texts(name: str) -> list[str]:
    """Standard input, a file of one text a line, or else `name` itself."""
    if name == "-":
        return split_lines(decode_text(sys.stdin.buffer.read(), "The standard input"), "The standard input")
    if not name.strip():
        raise DataError("The text is empty. Give a text, a file of one text a line, or - for standard input.")
    looks_like_path = len(name.split()) == 1 and ("/" in name or Path(name).suffix[1:].isalnum())
    is_file = looks_like_path or name.lower().endswith(".txt") or os.path.isfile(name)  # noqa: PTH113
    return read_texts(name) if is_file else [name]
