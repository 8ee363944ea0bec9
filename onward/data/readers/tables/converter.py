"""Turns a table's chunks into a model's inputs and target, as a schema says."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onward.data.labels import Classes, Spellings
from onward.data.readers.files import listed
from onward.data.readers.spool import Spool
from onward.data.readers.tables.cells import as_strings, distinct, read_numbers, yes_no_as_numbers
from onward.data.readers.tables.paths import image_paths
from onward.data.readers.tables.survey import LARGEST_NUMBER
from onward.data.readers.tables.table import Chunk, Table
from onward.data.samples import UNNAMED_INPUT, LazyRows
from onward.data.schema import Column, Gaps, Schema
from onward.data.tokenizer import Encoder, Text, TokenRows
from onward.errors import DataError
from onward.ir import Array

_UNKNOWN = -1


class Converter:
    """Collects the converted rows. `notes` holds warnings for the user, at most one for each column."""

    def __init__(self, table: Table, schema: Schema, encoder: Encoder | None, path: Path) -> None:
        self._table, self._schema, self._path = table, schema, path
        self.files: list[Path] = []  # if the table lists images
        self._names = {c.name: table.require(c.name, "the model was trained on") for c in schema.columns}
        self._tokens = TokenRows(encoder) if encoder else None
        self._spools: dict[str, Spool] = defaultdict(Spool)
        self._spellings = {c.name: Spellings(c.categories) for c in schema.columns if c.categories}
        self._strings: dict[str, int] = {}
        self.notes: dict[str, str] = {}

    def texts(self, chunk: Chunk) -> Iterable[Text]:
        columns = [as_strings(chunk.columns[name]).to_pylist() for name in self._names.values()]
        stripped = [map(str.strip, texts) for texts in columns]
        return stripped[0] if len(columns) == 1 else zip(*stripped, strict=True)

    def add(self, chunk: Chunk) -> None:
        columns = self._schema.columns
        if self._tokens:
            self._tokens.add(self.texts(chunk))
        elif columns[0].kind == "image":
            self.files += image_paths(chunk, self._names[columns[0].name], self._path)
        elif columns[0].input is None:
            side_by_side = np.array([self._values(chunk, column) for column in columns], np.float32).T
            self._spools[UNNAMED_INPUT].append(side_by_side)
        else:
            for column in columns:
                self._spools[column.name].append(self._values(chunk, column)[:, None])

    def inputs(self) -> dict[str, LazyRows]:
        if self._tokens:
            return self._tokens.finish()
        columns = self._schema.columns
        if columns[0].input is None:
            return {UNNAMED_INPUT: LazyRows.of(self._spools[UNNAMED_INPUT].finish(), _OneHot(columns))}
        strings = partial(_look_up, np.array(list(self._strings), object))
        return {
            str(c.input): LazyRows.of(
                self._spools[c.name].finish(), strings if c.kind == "string" else np.asarray
            )
            for c in columns
        }

    def target(self, chunk: Chunk, classes: Classes | None) -> Array:
        labels = self._schema.labels
        if classes is None:
            chunk = replace(chunk, columns={c.name: yes_no_as_numbers(chunk.columns[c.name]) for c in labels})
            return np.array([self._numbers(chunk, c, c.name, None) for c in labels], np.float32).T
        name = labels[0].name
        texts, codes = distinct(chunk.columns[name])
        firsts = np.unique(codes, return_index=True)[1]
        numbers = [
            classes.number(text, chunk.place(row, name)) for text, row in zip(texts, firsts, strict=True)
        ]
        return np.array(numbers, np.int64)[codes]

    def _values(self, chunk: Chunk, column: Column) -> Array:
        """Returns the numbers, or for each text its index among the categories or strings."""
        name = self._names[column.name]
        if column.kind in ("number", "integer"):
            values = self._numbers(chunk, column, name, self._schema.gaps)
            return values.astype(np.int64) if column.kind == "integer" else values
        texts, codes = distinct(chunk.columns[name])
        spellings = self._spellings.get(column.name)
        places = [spellings.find(text) if spellings else None for text in texts]
        if spellings and None in places and name not in self.notes:
            first = places.index(None)
            self.notes[name] = (
                f"{chunk.place(int((codes == first).argmax()), name)} holds {listed([texts[first]])}, which "
                f"counts as none of the model's categories ({listed(column.categories)})."
            )
        if column.kind == "category":
            return np.array([_UNKNOWN if place is None else place for place in places])[codes]
        tidy = (t.strip() if p is None else column.categories[p] for t, p in zip(texts, places, strict=True))
        return np.array([self._strings.setdefault(text, len(self._strings)) for text in tidy])[codes]

    def _numbers(self, chunk: Chunk, column: Column, name: str, gaps: Gaps | None) -> Array:
        """`gaps` is None for a label, which cannot be filled in."""
        values, words = read_numbers(chunk.columns[name], self._table.decimal)
        empty, integer = np.isnan(values) & ~words, column.kind == "integer"
        if gaps == "fill":
            values = np.where(empty, column.fill, values)
        with np.errstate(over="ignore"):
            scaled: Array = (values - column.mean) / column.std
        good = np.abs(scaled) <= LARGEST_NUMBER
        if integer:
            good &= (values == values.round()) & (np.abs(values) <= 2**53)
        elif gaps == "keep":
            good |= empty
        if good.all():
            return scaled
        row = int(good.argmin())
        place, cell = chunk.place(row, name), as_strings(chunk.columns[name])[row].as_py().strip()
        held = f"holds {listed([cell])}" if cell else "is empty"
        if empty[row]:
            way_out = ", or give --fill-missing for the column's mean" if gaps == "refuse" else ""
            raise DataError(f"{place} {held}, but needs a number. Fill it in or remove the row{way_out}.")
        needed = "a whole number" if integer else "a number" if words[row] else "a number that float32 holds"
        mark = " The file's decimal mark is a comma." if self._table.decimal == "," else ""
        raise DataError(f"{place} {held}, but needs {needed}.{mark} Correct the cell, or remove the row.")


class _OneHot:
    """Expands category indices to one-hot columns. An unknown category leaves them all zero."""

    def __init__(self, columns: Sequence[Column]) -> None:
        widths = np.array([column.width for column in columns])
        self._starts, self._width = np.cumsum(widths) - widths, int(widths.sum())
        self._categories = np.array([column.kind == "category" for column in columns])

    def __call__(self, rows: Array) -> Array:
        categories = self._categories
        if not categories.any():
            return rows
        wide = np.zeros((len(rows), self._width), np.float32)
        wide[:, self._starts[~categories]] = rows[:, ~categories]
        codes = rows[:, categories].astype(np.int64)
        row, column = np.nonzero(codes != _UNKNOWN)
        wide[row, self._starts[categories][column] + codes[row, column]] = 1
        return wide


def _look_up(strings: Array, codes: Array) -> Array:
    found: Array = strings[codes].astype(str)
    return found
