"""CSV and TSV files."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onward.data.readers.files import warn
from onward.data.readers.tables.cells import vote_on_decimal
from onward.data.readers.tables.dialect import Layout, find_layout, is_blank
from onward.data.readers.tables.table import CHUNK_CHARACTERS, Chunk, Table
from onward.data.text import TextFile
from onward.errors import DataError

_SAMPLE_CHARACTERS = 1 << 18
_TOTALS = ("total", "totals", "grand total", "sum", "summe")


def open_delimited(path: Path, hints: Collection[str], decimal: str | None) -> Table:
    text = TextFile(path)
    with text.open() as file:
        # A few whole lines at least, however wide they are.
        start = "".join([*file.readlines(_SAMPLE_CHARACTERS), file.readline(), file.readline()])
    layout = find_layout(start, hints)
    if layout.header is None:
        warn(f"{path} has no header, so its columns are called 1 to {layout.width}.")
        names = [str(number) for number in range(1, layout.width + 1)]
    else:
        names = [name or f"Unnamed: {place}" for place, name in enumerate(layout.header)]
    return Table(names, partial(_chunks, text, layout, names), decimal or _decimal_mark(layout))


def _decimal_mark(layout: Layout) -> str:
    mark, either = vote_on_decimal(cell for row in layout.sample for cell in row.cells)
    separator = layout.dialect.separator
    if mark is None and either and (separator == ";" or (separator != "," and "," in either)):
        line = next(row.first_line for row in layout.sample if either in row.cells)
        raise DataError(
            f"Line {line} has the number {either!r}, whose mark could part decimals or thousands. "
            "Give --decimal , or --decimal . to say which is the decimal mark."
        )
    return mark or "."


def _chunks(text: TextFile, layout: Layout, names: list[str]) -> Iterator[Chunk]:
    with text.open() as file:
        done = sum(1 for _ in zip(range(layout.skipped_lines), file, strict=False))
        last = None
        while lines := file.readlines(CHUNK_CHARACTERS):
            chunk, count = _plain_chunk(lines, done, layout, names), len(lines)
            if chunk is None:
                chunk, count = _careful_chunk(lines, file, done, layout, names)
            done += count
            if len(chunk):
                last = chunk
                yield chunk
    if last is not None:
        _refuse_totals(last, names[0])


def _plain_chunk(lines: list[str], done: int, layout: Layout, names: list[str]) -> Chunk | None:
    """Arrow is many times faster, where each line is a full row and nothing is quoted."""
    content, separator = "".join(lines).encode(), layout.dialect.separator
    blanks = f"{separator} \t\n"
    if (layout.dialect.quoted and b'"' in content) or not all(line.strip(blanks) for line in lines):
        return None
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        columns = {name: cells.combine_chunks() for name, cells in zip(names, table.columns, strict=True)}
        return Chunk(columns, range(done + 1, done + 1 + len(lines)))
    return None


def _careful_chunk(
    lines: list[str], file: TextIO, done: int, layout: Layout, names: list[str]
) -> tuple[Chunk, int]:
    """Also how many lines it took, since the last row may go on in the file."""
    reader, width = layout.dialect.reader(chain(lines, iter(file.readline, ""))), layout.width
    cells: list[str] = []
    numbers = []
    while reader.line_num < len(lines):
        number = done + reader.line_num + 1
        try:
            row = next(reader)
        except csv.Error as error:
            raise DataError(
                f"Line {number} has a quotation mark that is not closed, or text after it ({error}). "
                'Put the whole cell in quotes, and write "" for a quote inside it.'
            ) from error
        if is_blank(row) or (len(row) < width and row[0].startswith("#")):
            continue
        if len(row) < width - _unnamed_at_end(layout, len(row)) or not is_blank(row[width:]):
            raise DataError(
                f"Line {number} has {len(row)} cells, but the table has {width} columns. Give each row a "
                f"cell for each column, and put cells that hold {layout.dialect.separator!r} in quotes."
            )
        cells += row if len(row) == width else (row + [""] * width)[:width]
        numbers.append(number)
    flat = pa.array(cells, pa.string())
    columns = {name: flat.take(np.arange(place, len(cells), width)) for place, name in enumerate(names)}
    return Chunk(columns, numbers), reader.line_num


def _unnamed_at_end(layout: Layout, given: int) -> int:
    """A header may end on separators that the rows lack."""
    rest = layout.header[given:] if layout.header else ()
    return 0 if any(rest) else len(rest)


def _refuse_totals(chunk: Chunk, name: str) -> None:
    cells = chunk.columns[name]
    word = cells[-1].as_py()
    if word.strip(" :").lower() in _TOTALS and len(chunk) > 1 and pc.sum(pc.equal(cells, word)).as_py() == 1:
        raise DataError(
            f"Line {chunk.numbers[-1]} begins with {word!r}, and looks like a row of totals. "
            "Remove it, or move it up if it is data."
        )
