"""Writing answers for people and for programs. Users' text stays text."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable
from itertools import islice
from typing import IO, Any

import rich.table
from rich.text import Text

from onward.cli.jobs.answers import Table
from onward.training.display import plain_console, printable

_ROWS_SHOWN, _COLUMNS_SHOWN = 20, 8
# A spreadsheet runs a cell that begins so, unless it is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(table: Table, file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, table.header))
    writer.writerows(map(_inert, row) for row in table.rows)


def write_json_lines(table: Table, file: IO[str]) -> None:
    for row in table.rows:
        cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
        file.write(json.dumps(dict(zip(table.header, cells, strict=True)), ensure_ascii=False) + "\n")


def show(table: Table, count: int) -> None:
    """The first rows on a terminal, and elsewhere all of them as CSV."""
    if not sys.stdout.isatty():
        write_csv(table, sys.stdout)
        return
    rows = (row[:_COLUMNS_SHOWN] for row in islice(table.rows, _ROWS_SHOWN))
    console = plain_console()
    console.print(grid(table.header[:_COLUMNS_SHOWN], rows), soft_wrap=False)
    if count > _ROWS_SHOWN or len(table.header) > _COLUMNS_SHOWN:
        console.print(f"This is a part of {count:,} rows. Write them all with --out FILE.csv, or pipe them.")


def grid(header: list[str], rows: Iterable[Iterable[Any]]) -> rich.table.Table:
    columns = (rich.table.Column(Text(printable(name)), overflow="fold") for name in header)
    table = rich.table.Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", "\n")  # which the writer quotes
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
