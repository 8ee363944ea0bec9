"""One pass over a table, to learn what each column holds."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onward.data.labels import key_of, value_key
from onward.data.readers.tables.cells import as_strings, distinct, read_numbers
from onward.data.readers.tables.dates import are_dates
from onward.data.readers.tables.table import Chunk, Table, no_rows
from onward.ir import Array

LARGEST_NUMBER = float(np.finfo(np.float32).max)
MOST_CATEGORIES = 1000
_CODE_SAMPLE = 4096


@dataclass
class Facts:
    """Running statistics of one column. `counts` stops growing soon after it has `most` distinct texts."""

    name: str
    most: int
    rows: int = 0
    numbers: int = 0
    words: int = 0  # cells that are neither empty nor a number
    characters: int = 0
    first_word: str = ""
    first_place: str = ""
    has_dates: bool = False
    is_increasing: bool = True
    equal_codes: tuple[str, ...] = ()  # such as 1.1 and 1.10, among the first rows
    smallest: float = math.inf
    largest: float = -math.inf
    counts: Counter[str] = field(default_factory=Counter)
    _mean: float = 0.0
    _squares: float = 0.0

    @property
    def is_numeric(self) -> bool:
        return self.numbers > 0 and self.numbers >= self.words

    @property
    def is_dates(self) -> bool:
        return self.has_dates and not self.is_numeric

    @property
    def is_empty(self) -> bool:
        return not self.numbers and not self.words

    @property
    def mean(self) -> float:
        rounded = _rounded(self._mean)
        return rounded if abs(rounded - self._mean) < 1e-3 * self.std else self._mean

    @property
    def std(self) -> float:
        varies = self.smallest < self.largest
        return (_rounded(math.sqrt(self._squares / self.numbers)) or 1.0) if varies else 1.0

    def add(self, chunk: Chunk, decimal: str, *, counted: bool) -> None:
        cells = chunk.columns[self.name]
        values, words = read_numbers(cells, decimal)
        if not self.rows and not words.any():
            self.equal_codes = _equal_codes(cells[:_CODE_SAMPLE], values[:_CODE_SAMPLE])
        self.rows += len(cells)
        self._add_numbers(values[np.abs(values) <= LARGEST_NUMBER])
        if words.any():
            if not self.words:
                row = int(words.argmax())
                self.first_word, self.first_place = cells[row].as_py(), chunk.place(row, self.name)
                self.has_dates = are_dates(cells.filter(words))
            self.words += int(words.sum())
            self.characters += pc.sum(pc.utf8_length(pc.utf8_trim_whitespace(as_strings(cells)))).as_py()
        if (counted or not self.is_numeric) and len(self.counts) <= self.most:
            self._count(cells)

    def _add_numbers(self, values: Array) -> None:
        if not len(values):
            return
        self.is_increasing = (
            self.is_increasing and values[0] > self.largest and bool((np.diff(values) > 0).all())
        )
        self.smallest, self.largest = min(self.smallest, values.min()), max(self.largest, values.max())
        mean, total = float(values.mean()), self.numbers + len(values)
        shift = mean - self._mean
        self._squares += float(values.var()) * len(values) + shift**2 * self.numbers * len(values) / total
        self._mean += shift * len(values) / total
        self.numbers = total

    def _count(self, cells: pa.Array) -> None:
        texts, codes = distinct(cells)
        self.counts.update(dict(zip(texts[: self.most + 1], np.bincount(codes).tolist(), strict=False)))


def survey(table: Table, names: Collection[str], counted: Mapping[str, int]) -> dict[str, Facts]:
    """`counted` names the numeric columns whose distinct values are counted too, with a limit for each."""
    facts = {name: Facts(name, counted.get(name, 2 * MOST_CATEGORIES)) for name in names}
    rows = 0
    for chunk in table.chunks():
        rows += len(chunk)
        for name, column in facts.items():
            column.add(chunk, table.decimal, counted=name in counted)
    if not rows:
        raise no_rows()
    return facts


def _equal_codes(cells: pa.Array, values: Array) -> tuple[str, ...]:
    if pc.count_distinct(cells).as_py() <= len(np.unique(values)):
        return ()
    seen: dict[str, str] = {}
    for key in map(key_of, distinct(cells)[0]):
        if (first := seen.setdefault(value_key(key), key)) != key:
            return first, key
    return ()


def _rounded(number: float) -> float:
    """Drops the last digits, which depend on where the chunks end."""
    return float(f"{number:.12g}")
