"""Warns of the options that have no effect on the data that was read."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onward.data.dataset import Dataset
from onward.data.readers.files import PARQUET_SUFFIXES, warn
from onward.data.request import Form, Request
from onward.data.schema import Schema

if TYPE_CHECKING:  # Arrow is slow to import
    from onward.data.readers.tables.table import Table

_FOR_TABLES = ("text", "drop", "categorical", "fill_missing", "standardize", "decimal")


def warn_unused(source: str | Path, form: Form | None, data: Dataset, request: Request) -> None:
    """`form` is None for plain texts."""
    for option in _unused(source, form, data, request):
        warn(f"{option} has no effect with {source}.")


def _unused(source: str | Path, form: Form | None, data: Dataset, request: Request) -> Iterator[str]:
    encodes_text = data.info.kind == "text" and form != "arrays"
    is_read = {
        **dict.fromkeys(_FOR_TABLES, form == "table"),
        **dict.fromkeys(("tokenizer", "max_length"), encodes_text),
        "label": form in ("table", "arrays"),
        "encoding": form in (None, "table") and Path(source).suffix.lower() not in PARQUET_SUFFIXES,
        "data_dir": form == "built-in" and data.name != "digits",
        "augment": data.train._augmentation is not None,
    }
    yield from (
        f"--{name.replace('_', '-')}" for name, read in is_read.items() if not read and getattr(request, name)
    )
    if request.standardize is False and form != "table":
        yield "--no-standardize"
    if request.vocabulary and (request.tokenizer or not encodes_text):
        yield "`vocabulary`"


def unused_on_table(table: "Table", schema: Schema, request: Request) -> Iterator[str]:
    """The flags that the schema does not follow. To repeat the flags of training is no mistake."""
    columns = (*schema.columns, *schema.labels)
    kinds = {table.find(column.name): column.kind for column in columns}
    for flag, names, wanted in (
        ("--text", request.text, ("text", "string")),
        ("--categorical", request.categorical, ("category", "string", None)),
        ("--drop", request.drop, (None,)),
    ):
        for name in names:
            found = table.named(name)
            if (kinds.get(found) if found else None) not in wanted:
                yield f"{flag} {name}"
    scaled = any((column.mean, column.std) != (0, 1) for column in columns)
    if request.standardize not in (None, scaled):
        yield "--standardize" if request.standardize else "--no-standardize"
    has_numbers = any(column.kind in ("number", "integer") for column in schema.columns)
    if request.fill_missing and not (has_numbers and schema.gaps == "fill"):
        yield "--fill-missing"
