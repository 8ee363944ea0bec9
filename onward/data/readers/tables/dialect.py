"""Parses CSV text with Arrow's reader, and keeps track of line numbers, which Arrow does not."""

import re
from collections.abc import Sequence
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
        if not self.quoted or '"' not in text:
            rows = enumerate(text.split("\n"), first_line)
            return {line: row for line, row in rows if not self.is_blank(row)}, ""
        separator = re.escape(self.separator)
        cell = rf'(?: *+{_QUOTED}(?: ++(?=\n))?|(?! *+")[^{separator}\n]*+)'
        found = re.findall(rf"({cell}(?:{separator}{cell})*+)\n|([\s\S]+)", text)
        rest = found.pop()[1] if found[-1][1] else ""
        texts = [row for row, _ in found]
        lines = accumulate((1 + row.count("\n") for row in texts), initial=first_line)
        if re.search(rf'{separator} +"', text) or re.search(r'\n +"', f"\n{text}"):
            # Arrow takes a quote after spaces for a plain character.
            spaced = re.compile(rf"(?<![^{separator}]) *({_QUOTED})")
            texts = [spaced.sub(lambda match: match[1], row) if ' "' in row else row for row in texts]
        return {line: row for line, row in zip(lines, texts, strict=False) if not self.is_blank(row)}, rest

    def is_blank(self, row: str) -> bool:
        return self._blank.fullmatch(row) is not None

    def parse(self, rows: Sequence[str], width: int) -> tuple[list[pa.Array], dict[int, int]]:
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

    @cached_property
    def _blank(self) -> re.Pattern[str]:
        return re.compile(rf'(?:[\s{re.escape(self.separator)}]|"\s*"(?!"))*+')
