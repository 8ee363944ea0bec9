"""Data sets in CSV, TSV, JSON Lines and Parquet files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.data.dataset import DataInfo, Dataset, describe_images, describe_text
from onward.data.labels import Classes, as_target
from onward.data.readers.arrays import is_multi_hot, is_one_hot
from onward.data.readers.files import JSON_SUFFIXES, PARQUET_SUFFIXES, errors_about
from onward.data.readers.folders import augmented, common_shape, image_samples
from onward.data.readers.spool import Spool
from onward.data.readers.tables.converter import Converter
from onward.data.readers.tables.delimited import open_delimited
from onward.data.readers.tables.json_lines import open_json_lines
from onward.data.readers.tables.label_sets import find_label_set
from onward.data.readers.tables.parquet import open_frame, open_parquet
from onward.data.readers.tables.planning import USUAL_LABELS, Planner
from onward.data.readers.tables.table import Table, name_key, no_rows
from onward.data.request import Request
from onward.data.samples import Samples
from onward.data.schema import Schema
from onward.data.text import TextFile
from onward.data.tokenizer import Encoder, joined
from onward.data.vocabulary import Vocabulary
from onward.errors import DataError, warn
from onward.ir import Array


def load_table(path: Path, request: Request, frame: Any = None) -> Dataset:
    """With a DataFrame, `path` is only its name."""
    if request.decimal not in (None, ".", ","):
        raise DataError(f"--decimal takes a point or a comma, not {request.decimal!r}.")
    encoder = request.encoder
    with errors_about(path):
        table = open_table(path, request) if frame is None else open_frame(frame, request.decimal)
        if label_set := find_label_set(table, request) if request.labelled else None:
            table = label_set.expanded(table)
            request = replace(request, label=label_set.names, targets="values")
        planner = Planner(table, request)
        schema, classes = planner.plan()
        schema = replace(schema, label_set=(label_set.column, label_set.separator)) if label_set else schema
        is_text = schema.columns[0].kind == "text"
        encoder = (encoder or _vocabulary(table, schema, request)) if is_text else None
        converter = Converter(table, schema, encoder, path)
        target = _convert(table, converter, classes, request)
        files = converter.files
        if files:
            rows = image_samples(files, target, common_shape(files, request))
        else:
            rows = Samples(converter.inputs(), target)
        info = _describe(schema, encoder, request, rows)
        if target is not None:
            target, info = _with_target(target, info, classes, request)
            rows = rows.with_target(target)
    for note in (*planner.notes, *converter.notes.values()):
        warn(f"{path}: {note}")
    if files:
        return Dataset(path.stem, augmented(rows, info, request), None, info, tuple(map(str, files)))
    return Dataset(path.stem, rows, None, info)


def open_table(path: Path, request: Request) -> Table:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return open_parquet(path, request.decimal)
    text = TextFile(path, request.encoding)
    if path.suffix.lower() in JSON_SUFFIXES:
        return open_json_lines(text, request.decimal)
    return open_delimited(text, _hints(request), request.decimal)


def _hints(request: Request) -> set[str]:
    stored = request.like.table if request.like else None
    known = [column.name for column in (*stored.columns, *stored.labels)] if stored else []
    known = (
        [column.name for column in stored.columns] + [stored.label_set[0]]
        if stored and stored.label_set
        else known
    )
    given = [*(request.label or USUAL_LABELS), *request.text, *request.drop, *request.categorical]
    keys = map(name_key, [*known, *given, *request.model.inputs])
    # Single characters and numbers also occur as data, so they do not help to find the header.
    return {key for key in keys if len(key) > 1 and not key.isdecimal()}


def _vocabulary(table: Table, schema: Schema, request: Request) -> Vocabulary:
    if request.model.trained:
        raise DataError(
            "The model's file does not say how text becomes ids. Give --tokenizer tokenizer.json."
        )
    converter = Converter(table, schema, None, Path())
    texts = (joined(text) for chunk in table.chunks() for text in converter.texts(chunk))
    return Vocabulary.build(texts, length=request.max_length)


def _convert(table: Table, converter: Converter, classes: Classes | None, request: Request) -> Array | None:
    targets, rows = Spool(), 0
    for chunk in table.chunks():
        converter.add(chunk)
        if request.labelled:
            targets.append(converter.target(chunk, classes))
        rows += len(chunk)
        if request.limit and rows >= request.limit:
            break
    if not rows:
        raise no_rows()
    return targets.finish() if request.labelled else None


def _describe(schema: Schema, encoder: Encoder | None, request: Request, rows: Samples) -> DataInfo:
    if encoder:
        info = describe_text(encoder)
    elif schema.columns[0].kind == "image":
        info = request.like or describe_images(rows, None)
    else:
        width = 1 if schema.columns[0].input else sum(column.width for column in schema.columns)
        info = DataInfo("array", (width,))
    like = request.like or info
    return replace(
        info, table=schema, classes=like.classes, class_names=like.class_names, target_size=like.target_size
    )


def _with_target(
    target: Array, info: DataInfo, classes: Classes | None, request: Request
) -> tuple[Array, DataInfo]:
    if classes is not None:
        target, count = as_target(target, classes, request)
        return target, replace(info, classes=count, class_names=classes.names, target_size=1)
    assert info.table is not None
    if not request.takes_values and is_one_hot(target):
        names = request.class_names or tuple(label.name for label in info.table.labels)
        return target.argmax(axis=1), replace(info, classes=target.shape[1], class_names=names)
    info = replace(info, classes=None, class_names=None, target_size=target.shape[1])
    is_multi_label = bool(info.table and info.table.label_set) or (
        request.may_be_multi_label and is_multi_hot(target)
    )
    return target, replace(info, multi_label=is_multi_label)
