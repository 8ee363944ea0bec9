"""Warns of the options that have no effect on the data that was read."""

from pathlib import Path

from onward.data.dataset import Dataset
from onward.data.readers.files import PARQUET_SUFFIXES, warn
from onward.data.request import Form, Request

_FOR_TABLES = ("text", "drop", "categorical", "fill_missing", "standardize", "decimal")


def warn_unused(source: str | Path, form: Form | None, data: Dataset, request: Request) -> None:
    """`form` is None for plain texts."""
    encodes_text = data.info.kind == "text" and form != "arrays"
    is_read = {
        **dict.fromkeys(_FOR_TABLES, form == "table"),
        **dict.fromkeys(("tokenizer", "max_length"), encodes_text),
        "label": form in ("table", "arrays"),
        "encoding": form in (None, "table") and Path(source).suffix.lower() not in PARQUET_SUFFIXES,
        "data_dir": form == "built-in" and data.name != "digits",
        "augment": data.train.is_augmented,
    }
    unused = [name for name, read in is_read.items() if not read and getattr(request, name)]
    options = [f"--{name.replace('_', '-')}" for name in unused]
    if request.standardize is False and form != "table":
        options.append("--no-standardize")
    if request.vocabulary and (request.tokenizer or not encodes_text):
        options.append("`vocabulary`")
    for option in options:
        warn(f"{option} has no effect with {source}.")
