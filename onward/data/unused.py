"""Warns of the options that have no effect on the data that was read."""

from collections.abc import Iterator
from pathlib import Path

from onward.data.dataset import Dataset
from onward.data.files import warn
from onward.data.request import Form, Request

_FOR_TABLES = ("text", "drop", "categorical", "fill_missing", "standardize", "decimal")


def warn_unused(source: str | Path, form: Form | None, data: Dataset, request: Request) -> None:
    """`form` is None for plain texts. A table's `Planner` checks the options that name columns."""
    for option in _unused(form, data, request):
        warn(f"{option} has no effect with {source}.")


def _unused(form: Form | None, data: Dataset, request: Request) -> Iterator[str]:
    encodes_text = data.info.kind == "text" and form != "arrays"
    is_read = {
        **dict.fromkeys(_FOR_TABLES, form == "table"),
        **dict.fromkeys(("tokenizer", "max_length"), encodes_text),
        "label": form in ("table", "arrays"),
        "data_dir": form == "built-in" and data.name != "digits",
    }
    yield from (
        f"--{name.replace('_', '-')}" for name, read in is_read.items() if not read and getattr(request, name)
    )
    if request.standardize is False and form != "table":
        yield "--no-standardize"
    if request.vocabulary and (request.tokenizer or not encodes_text):
        yield "`vocabulary`"
