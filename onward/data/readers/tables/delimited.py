"""CSV and TSV files."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice

import pyarrow.compute as pc

from onward.data.readers.limits import MAX_LINE_LENGTH
from onward.data.readers.tables.cells import vote_on_decimal
from onward.data.readers.tables.layout import Layout, find_layout
from onward.data.readers.tables.table import CHUNK_CHARACTERS, Chunk, Table
from onward.data.text import TextFile
from onward.errors import DataError, warn

_SAMPLE_CHARACTERS = 1 << 18
_TOTALS = ("total", "totals", "grand total", "sum", "summe")


def open_delimited(text: TextFile, hints: Collection[str], decimal: str | None) -> Table:
    # Four blocks hold at least four lines, however long those are.
    layout = find_layout("".join(islice(text.blocks(_SAMPLE_CHARACTERS // 4), 4)), hints)
    if layout.header is None:
        names = [str(place + 1) for place in range(len(layout.sample[0].cells))]
        warn(f"{text.path} has no header, so its columns are called 1 to {len(names)}.")
    else:
        names = [name or f"Unnamed: {place}" for place, name in enumerate(layout.header)]
    return Table(names, partial(_chunks, text, layout, names), decimal or _decimal_mark(layout))


def _decimal_mark(layout: Layout) -> str:
    mark, either = vote_on_decimal(cell for row in layout.sample for cell in row.cells)
    separator = layout.dialect.separator
    if mark is None and either and (separator == ";" or (separator != "," and "," in either)):
        line = next(row.line for row in layout.sample if either in row.cells)
        raise DataError(
            f"Line {line} has the number {either.strip()!r}, whose mark could part decimals or thousands. "
            "Give --decimal , or --decimal . to say which is the decimal mark."
        )
    return mark or "."


def _chunks(text: TextFile, layout: Layout, names: Sequence[str]) -> Iterator[Chunk]:
    line, rest, last = layout.skipped_lines + 1, "", None
    for block in text.blocks(CHUNK_CHARACTERS, skip=layout.skipped_lines):
        block = rest + block  # A quoted cell may span blocks.
        rows, rest = layout.dialect.rows(block, line)
        line += block.count("\n") - rest.count("\n")
        if chunk := _chunk(rows, layout, names):
            yield (last := chunk)
        if len(rest) > MAX_LINE_LENGTH:
            break
    if rest:
        raise DataError(
            f"Line {line} has a quotation mark that is not closed, or text after it. "
            'Put the whole cell in quotes, and write "" for a quote inside it.'
        )
    if last:
        _refuse_totals(last, names[0])


def _chunk(rows: dict[int, str], layout: Layout, names: Sequence[str]) -> Chunk:
    """Skips comments, and forgives empty cells at the end of a row or of the header."""
    dialect, width, lines = layout.dialect, len(names), list(rows)
    columns, ragged = dialect.parse(rows.values(), width)
    for index, cells in ragged.items():
        line, row = lines[index], rows[lines[index]]
        kept, *extra = row.rsplit(dialect.separator, max(0, cells - width))
        if cells < width and row.lstrip(' "').startswith("#"):
            del rows[line]
        elif cells < width and layout.header and not any(layout.header[cells:]):
            rows[line] += dialect.separator * (width - cells)
        elif extra and all(map(dialect.is_blank, extra)):
            rows[line] = kept
        else:
            raise DataError(
                f"Line {line} has {cells} cells, but the table has {width} columns. Give each row a "
                f"cell for each column, and put cells that hold {dialect.separator!r} in quotes."
            )
    if ragged:
        columns, lines = dialect.parse(rows.values(), width)[0], list(rows)
    return Chunk(dict(zip(names, columns, strict=True)), lines)


def _refuse_totals(chunk: Chunk, name: str) -> None:
    cells = chunk.columns[name]
    word = cells[-1].as_py()
    if word.strip(" :").lower() in _TOTALS and len(chunk) > 1 and pc.sum(pc.equal(cells, word)).as_py() == 1:
        raise DataError(
            f"Line {chunk.numbers[-1]} begins with {word!r}, and looks like a row of totals. "
            "Remove it, or move it up if it is data."
        )
