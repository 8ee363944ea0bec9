"""Parses CSV text with Arrow's reader, and keeps track of line numbers, which Arrow does not."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import pyarrow as pa
import pyarrow.csv

_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def rows(self, text: str, first_line: int) -> tuple[dict[int, str], str]:
        """Returns the rows that are not blank by line number, and the text from the first bad quote on.

        Arrow accepts a quote that is never closed, and would put the rest of the file into that cell.
        """
        if self.quoted and '"' in text:
            rows, rest = self._quoted_rows(text, first_line)
        else:
            rows, rest = dict(enumerate(text.split("\n")[:-1], first_line)), ""
        if re.search(rf'\n[\s"{re.escape(self.separator)}]*?\n', f"\n{text}"):  # faster than testing each row
            rows = {line: row for line, row in rows.items() if not self.is_blank(row)}
        return rows, rest

    def is_blank(self, row: str) -> bool:
        return self._blank.fullmatch(row) is not None

    def parse(self, rows: Iterable[str], width: int) -> tuple[list[pa.Array], dict[int, int]]:
        """Returns the columns of the rows that have `width` cells, and the width of each other by index."""
        others: dict[int, int] = {}

        def skip(row: pyarrow.csv.InvalidRow) -> str:
            others[row.number - 1] = row.actual_columns
            return "skip"

        # Arrow drops a byte order mark at the start, so one is added to protect the first cell.
        content, names = "\n".join([*rows, ""]).encode("utf-8-sig"), list(map(str, range(width)))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 2),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=skip,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return [column.combine_chunks() for column in table.columns], others

    def _quoted_rows(self, text: str, first_line: int) -> tuple[dict[int, str], str]:
        separator = re.escape(self.separator)
        cell = rf'(?: *+{_QUOTED}(?: ++(?=\n))?|(?! *+")[^{separator}\n]*+)'
        found = re.findall(rf"({cell}(?:{separator}{cell})*+)\n|([\s\S]+)", text)
        rest = found.pop()[1] if found[-1][1] else ""
        rows = [row for row, _ in found]
        if re.search(rf'{separator} +"', text) or re.search(r'\n +"', f"\n{text}"):
            # Arrow takes a quote after spaces for a plain character, so those spaces are removed.
            spaced = re.compile(rf"(?<![^{separator}]) *({_QUOTED})")
            rows = [spaced.sub(lambda match: match[1], row) if ' "' in row else row for row in rows]
        lines = accumulate((1 + row.count("\n") for row in rows), initial=first_line)
        return dict(zip(lines, rows, strict=False)), rest

    @cached_property
    def _blank(self) -> re.Pattern[str]:
        return re.compile(rf'(?:[\s{re.escape(self.separator)}]|"\s*"(?!"))*+')
