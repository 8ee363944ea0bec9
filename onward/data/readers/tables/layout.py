"""Chooses the separator and the header of a CSV file, guided by the column names that Onward expects."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from onward.data.readers.limits import MAX_COLUMNS
from onward.data.readers.tables.cells import decimal_marks
from onward.data.readers.tables.dialect import Dialect
from onward.data.readers.tables.table import name_key, no_rows

_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 200
_LONGEST_PREAMBLE, _LONGEST_NAME = 50, 200
_NUMERALS = "0123456789.,+-e "


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """`sample` holds the first rows of data, which begin after `skipped_lines`."""

    dialect: Dialect
    header: list[str] | None
    skipped_lines: int
    sample: list[Row]


def find_layout(start: str, hints: Collection[str]) -> Layout:
    """`start` is the beginning of the file, and `hints` are the `name_key`s that the header may hold."""
    declared = re.match(r'(?i)"?sep=([\t;,|])"?\s*?\n', start)
    separators = [declared[1]] if declared else [each for each in _SEPARATORS if each in start or each == ","]
    dialects = [_dialect(separator, start) for separator in separators]
    samples = {dialect: _sample(dialect, start)[bool(declared) :] for dialect in dialects}
    dialect = max(samples, key=lambda each: (*_score(samples[each], hints), each.separator == ","))
    if not declared and not _score(samples[dialect], hints)[1]:
        dialect = Dialect(",")  # The table has one column.
    rows = samples[dialect] or _sample(Dialect(dialect.separator, quoted=False), start)[:1]
    if not rows:
        raise no_rows()
    top = _header_index(rows, hints)
    first, below = rows[top], rows[top + 1 :]
    if _is_data(first.cells, below, hints):
        return Layout(dialect, None, first.line - 1, rows[top:])
    header = [cell.strip().lstrip("\ufeff") for cell in first.cells]
    header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    return Layout(dialect, header, first.line + "".join(first.cells).count("\n"), below)


def _dialect(separator: str, start: str) -> Dialect:
    """Many tab-separated files use no quoting, so that a text may begin with a quotation mark."""
    dialect = Dialect(separator)
    # The sample may end inside a quoted cell, so it also counts as well quoted if one more quote fixes it.
    if separator == "\t" and all(dialect.rows(start + end, 1)[1] for end in ("", '"\n')):
        return Dialect(separator, quoted=False)
    return dialect


def _sample(dialect: Dialect, start: str) -> list[Row]:
    """The first rows, each with as many cells as it has."""
    lines, rows = defaultdict(list), dict(islice(dialect.rows(start, 1)[0].items(), _SAMPLE_ROWS))
    widths = dialect.parse(rows.values(), 1)[1]
    for index, line in enumerate(rows):
        lines[widths.get(index, 1)].append(line)
    sample: list[Row] = []
    for width, group in lines.items():
        if width > MAX_COLUMNS:  # This is an error only if the separator turns out to be the right one.
            sample += [Row(line, [""] * (MAX_COLUMNS + 1)) for line in group]
            continue
        columns = [column.to_pylist() for column in dialect.parse([rows[line] for line in group], width)[0]]
        sample += map(Row, group, map(list, zip(*columns, strict=True)))
    return sorted(sample)


def _score(rows: list[Row], hints: Collection[str]) -> tuple[int, int, bool]:
    """Ranks a separator by known names found, rows of the commonest width, and no separators left over."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    named = max((_known_names(row.cells, hints) for row in rows[:_LONGEST_PREAMBLE]), default=0)
    clean = not any(";" in cell or "\t" in cell for row in rows[:1] for cell in row.cells)
    return named, count if width > 1 else 0, clean


def _known_names(cells: list[str], hints: Collection[str]) -> int:
    words = {cell.lstrip("# ") for cell in set(cells) if len(cell) < _LONGEST_NAME and cell.strip(_NUMERALS)}
    return len(set(map(name_key, words)).intersection(hints))


def _header_index(rows: list[Row], hints: Collection[str]) -> int:
    """The first row that is as wide as the table, past titles, comments and rows of group names."""
    top = rows[:_LONGEST_PREAMBLE]
    filled = [[bool(cell.strip()) for cell in row.cells] for row in top]
    usual = sorted(map(sum, filled))[len(top) * 3 // 4]
    # The row must be wide, too: "Label: cats" may stand above a table.
    named = [
        _known_names(row.cells, hints) * (2 * sum(full) > usual)
        for row, full in zip(top, filled, strict=True)
    ]
    comments = [
        row.cells[0].lstrip(" ").startswith("#") and sum(full) < usual
        for row, full in zip(top, filled, strict=True)
    ]
    wide = [i for i, full in enumerate(filled) if sum(full) + (not full[0]) >= usual and not comments[i]]
    near = named[: wide[0] + 3] if wide else named
    return near.index(max(near)) if any(near) else next(iter(wide), 0)


def _is_data(cells: list[str], below: list[Row], hints: Collection[str]) -> bool:
    """The first row is data if it has numbers where the next row does, unless it is pandas' 0, 1, 2, ..."""
    numbers = [cell.strip() for cell in cells if decimal_marks(cell)]
    counting = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if not numbers or counting or _known_names([cell for cell in cells if not decimal_marks(cell)], hints):
        return False
    pairs = zip(cells, below[0].cells if below else cells, strict=False)
    return not any(cell.strip() and decimal_marks(under) and not decimal_marks(cell) for cell, under in pairs)
