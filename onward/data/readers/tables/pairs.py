"""A table of texts that belong together: a query and its answer, and perhaps a wrong answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onward.data.dataset import Dataset, describe_text
from onward.data.language.lengths import rounded_up, used_lengths
from onward.data.readers.files import errors_about, listed
from onward.data.readers.tables import open_table
from onward.data.readers.tables.cells import as_strings
from onward.data.readers.tables.planning import USUAL_LABELS
from onward.data.readers.tables.survey import survey
from onward.data.readers.tables.table import Table, name_key
from onward.data.request import Request
from onward.data.samples import LazyRows, Samples
from onward.data.schema import Column, Schema
from onward.data.tokenizer import MASK, Tokenizer, TokenRows
from onward.errors import DataError
from onward.ir import Array

# In the order in which they are taken, whatever that of the file.
_USUAL = ("anchor", "query", "question", "positive", "answer", "negative")
_MOST_SURVEYED = 1000


def holds_pairs(path: Path, request: Request) -> bool:
    """Whether it has two or three columns of texts, and none of them labels, which would repeat."""
    with errors_about(path):
        table = open_table(path, request)
        if (
            request.label
            or any(map(table.find, USUAL_LABELS))
            or not 2 <= len(names := _columns(table, request)) <= 3
        ):
            return False
        facts = survey(table, names, dict.fromkeys(names, _MOST_SURVEYED)).values()
    return len(request.text) > 1 or all(
        2 * len(each.counts) > min(each.rows, _MOST_SURVEYED) for each in facts
    )


def load_pairs(path: Path, request: Request, tokenizer: Tokenizer) -> Dataset:
    """A row of each input is [texts, tokens]. The target numbers the texts, alike where they are equal."""
    numbers: dict[str, int] = {}
    rows: list[list[int]] = []
    with errors_about(path):
        table = open_table(path, request)
        names = _columns(table, request)
        if not 2 <= len(names) <= 3:
            raise DataError(f"Name two columns of texts, each with --text. It has {listed(table.names, 20)}.")
        for chunk in table.chunks():
            for row, texts in enumerate(
                zip(*(as_strings(chunk.columns[n]).to_pylist() for n in names), strict=True)
            ):
                if empty := [name for name, text in zip(names, texts, strict=True) if not text.strip()]:
                    raise DataError(f"{chunk.place(row, empty[0])} is empty. Fill it in, or remove the row.")
                rows.append([numbers.setdefault(text.strip(), len(numbers)) for text in texts])
    target, tokens = np.array(rows[: request.limit]), TokenRows(tokenizer).add(numbers).finish()
    used = used_lengths(tokens[MASK][np.arange(len(numbers))]).max()
    length = tokenizer.length if request.model.tokens else rounded_up(used)
    inputs = {name: LazyRows.of(target, partial(_look_up, own, length)) for name, own in tokens.items()}
    info = replace(describe_text(tokenizer), table=Schema(tuple(Column(name, "text") for name in names)))
    return Dataset(path.stem, Samples(inputs, target), None, info)


def _look_up(tokens: LazyRows, length: int, ids: Array) -> Array:
    return tokens[ids][..., :length]


def _columns(table: Table, request: Request) -> Sequence[str]:
    if request.text:
        return [table.require(name, "--text names") for name in request.text]
    stored = request.like.table.columns if request.like and request.like.table else ()
    if len(known := [found for column in stored if (found := table.find(column.name))]) > 1:
        return known
    dropped = {table.require(name, "--drop names") for name in request.drop}
    facts = survey(table, [name for name in table.names if name not in dropped], {})
    texts = [name for name, each in facts.items() if each.words and not each.is_numeric and not each.is_dates]
    usual = [name for key in _USUAL for name in texts if name_key(name) == key]
    return usual if len(usual) > 1 else texts
