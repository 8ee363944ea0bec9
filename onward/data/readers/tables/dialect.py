"""Works out from its beginning how a CSV file is written, and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from onward.data.readers.limits import MAX_LINE_LENGTH
from onward.data.readers.tables.cells import decimal_marks
from onward.data.readers.tables.table import check_width, name_key, no_rows

_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 200
_LONGEST_PREAMBLE, _LONGEST_NAME = 50, 200
_NUMERALS = "0123456789.,+-e "
_SPACES_AFTER_QUOTE = re.compile(r'(?<=")[ ]+(?=\n?\Z)')


class Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        return csv.reader(
            (_SPACES_AFTER_QUOTE.sub("", line) if line.endswith((" ", " \n")) else line for line in lines),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    header: list[str] | None
    width: int
    skipped_lines: int
    sample: list[Row]


def find_layout(start: str, hints: Collection[str]) -> Layout:
    """`hints` are the keys of names that the header is likely to hold."""
    told = re.match(r'"?sep=(.)"?\s*?\n', start, re.IGNORECASE)
    separators = told[1] if told and told[1] in _SEPARATORS else _SEPARATORS
    dialects = [_dialect(separator, start) for separator in separators]
    samples = {dialect: list(islice(_rows(dialect, start), bool(told), _SAMPLE_ROWS)) for dialect in dialects}
    dialect = max(samples, key=lambda each: (*_fit(samples[each], hints), each.separator == ","))
    if not _fit(samples[dialect], hints)[1] and not told:
        dialect = dialects[separators.index(",")]
    rows = samples[dialect] or list(_rows(Dialect(dialect.separator, quoted=False), start))[:1]
    if not rows:
        raise no_rows()
    top = _header_index(rows, hints)
    first, below = rows[top], rows[top + 1 :]
    check_width(len(first.cells))
    if _is_data(first.cells, below, hints):
        return Layout(dialect, None, len(first.cells), first.first_line - 1, rows[top:])
    header = [cell.strip().lstrip("\ufeff") for cell in first.cells]
    header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    return Layout(dialect, header, len(header), first.last_line, below)


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _dialect(separator: str, start: str) -> Dialect:
    """Many tab-separated files know no quoting, so that a text may begin with a quotation mark."""
    if separator == "\t" and "\t" in start:
        try:
            list(Dialect(separator).reader(io.StringIO(start)))
        except csv.Error as error:
            return Dialect(separator, quoted="end of data" in str(error))
    return Dialect(separator)


def _rows(dialect: Dialect, start: str) -> Iterator[Row]:
    reader, line = dialect.reader(io.StringIO(start)), 0
    with suppress(csv.Error):  # the wrong separator, the sample's end, or a fault that is reported later
        for cells in reader:
            if not is_blank(cells):
                yield Row(line + 1, reader.line_num, cells)
            line = reader.line_num


def _fit(rows: list[Row], hints: Collection[str]) -> tuple[int, int, bool]:
    """The known names that it lays bare, the rows of its usual width, and whether no cell holds a rival."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    named = max((_named(row.cells, hints) for row in rows[:_LONGEST_PREAMBLE]), default=0)
    clean = not any(";" in cell or "\t" in cell for row in rows[:1] for cell in row.cells)
    return named, count if width > 1 else 0, clean


def _named(cells: list[str], hints: Collection[str]) -> int:
    words = {cell.lstrip("#") for cell in set(cells) if len(cell) < _LONGEST_NAME and cell.strip(_NUMERALS)}
    return len(set(map(name_key, words)).intersection(hints))


def _header_index(rows: list[Row], hints: Collection[str]) -> int:
    """The first row that is as wide as the table, past titles, comments and rows of group names."""
    top = rows[:_LONGEST_PREAMBLE]
    filled = [[bool(cell.strip()) for cell in row.cells] for row in top]
    usual = sorted(map(sum, filled))[len(top) * 3 // 4]
    # The row must be wide, too: "Label: cats" may stand above a table.
    named = [
        _named(row.cells, hints) * (2 * sum(full) > usual) for row, full in zip(top, filled, strict=True)
    ]
    comments = [
        row.cells[0].startswith("#") and sum(full) < usual for row, full in zip(top, filled, strict=True)
    ]
    wide = [i for i, full in enumerate(filled) if sum(full) + (not full[0]) >= usual and not comments[i]]
    near = named[: wide[0] + 3] if wide else named
    return near.index(max(near)) if any(near) else next(iter(wide), 0)


def _is_data(cells: list[str], below: list[Row], hints: Collection[str]) -> bool:
    """A first row is no header if it has numbers just where the next row has. pandas counts 0, 1, 2."""
    numbers = [cell.strip() for cell in cells if decimal_marks(cell)]
    counting = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if not numbers or counting or _named([cell for cell in cells if not decimal_marks(cell)], hints):
        return False
    pairs = zip(cells, below[0].cells if below else cells, strict=False)
    return not any(cell.strip() and decimal_marks(under) and not decimal_marks(cell) for cell, under in pairs)
