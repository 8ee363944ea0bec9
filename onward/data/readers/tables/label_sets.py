"""A column that lists several labels in a cell, as in "cat;dog" or a JSON list, becomes a column for each."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from onward.data.labels import Spellings, distinct_names
from onward.data.readers.files import listed
from onward.data.readers.tables.cells import as_strings
from onward.data.readers.tables.planning import USUAL_LABELS
from onward.data.readers.tables.table import Chunk, Table, name_key
from onward.data.request import Request
from onward.errors import DataError

_LIST = "[]"  # in place of a separator
_ITEM = re.compile(r"(.*)\[\d+\]")
_FLAGS = {"0", "1", "true", "false"}


@dataclass(frozen=True)
class LabelSet:
    column: str
    separator: str
    names: Sequence[str] = ()

    def sources(self, table: Table) -> list[str]:
        """A reader has made the columns a[0], a[1] and so on of a list."""
        keys = {name: found[1] if (found := _ITEM.fullmatch(name)) else name for name in table.names}
        return [name for name, key in keys.items() if name_key(key) == name_key(self.column)]

    def labels(self, chunk: Chunk, sources: Sequence[str]) -> Iterator[list[str]]:
        for cells in zip(*(as_strings(chunk.columns[name]).to_pylist() for name in sources), strict=True):
            parts = (
                cells
                if self.separator == _LIST
                else (p for cell in cells for p in cell.split(self.separator))
            )
            # A list that Python has printed into a CSV file keeps its brackets and quotes.
            yield [label for part in parts if (label := part.strip(" \t[]'\""))]

    def expanded(self, table: Table) -> Table:
        sources, spellings = self.sources(table), Spellings(self.names)
        kept = [name for name in table.names if name not in sources]
        if clash := set(kept) & set(self.names):
            raise DataError(f"{listed(sorted(clash))} is both a label and a column. Rename the column.")

        def chunks() -> Iterator[Chunk]:
            for chunk in table.chunks():
                flags = [[0] * len(chunk) for _ in self.names]
                for row, labels in enumerate(self.labels(chunk, sources)):
                    for label in labels:
                        if (found := spellings.find(label)) is None:
                            raise DataError(
                                f"{chunk.place(row, self.column)} has the label {listed([label])}, which "
                                f"is not among the model's ({listed(self.names)}). Correct it."
                            )
                        flags[found][row] = 1
                columns = dict(zip(self.names, map(pa.array, flags), strict=True))
                yield replace(chunk, columns={name: chunk.columns[name] for name in kept} | columns)

        return replace(table, names=[*kept, *self.names], chunks=chunks)


def find_label_set(table: Table, request: Request) -> LabelSet | None:
    stored = request.like.table if request.like else None
    if stored and stored.labels:
        found = stored.label_set and LabelSet(*stored.label_set, [label.name for label in stored.labels])
        found = found and replace(found, column=(*request.label, found.column)[0])
        return found if found and found.sources(table) else None
    may_guess = request.finds_label_sets and not (
        request.targets or request.class_names or request.categorical
    )
    if len(request.label) > 1 or not (request.has_label_sets or may_guess):
        return None
    named = (LabelSet(name, _LIST) for name in request.label or (*USUAL_LABELS, "tags"))
    found = next((each for each in named if each.sources(table)), None)
    if found is None or (not (request.label or request.has_label_sets) and found.column == "tags"):
        return None
    sources, first = found.sources(table), next(table.chunks(), None)
    if first is None:
        return None
    if sources == [table.find(found.column)]:
        text = "".join(as_strings(first.columns[sources[0]]).to_pylist())
        marks = [mark for mark in ("|;, " if request.has_label_sets else "|;") if mark in text]
        if not marks:
            return None
        found = replace(found, separator=marks[0])
    rows = [tuple(labels) for chunk in table.chunks() for labels in found.labels(chunk, sources)]
    groups = distinct_names(Counter(label for row in rows for label in row), by_value=False)
    # A list of numbers of one length is a vector, and names that always come together are one class.
    is_vector = found.separator == _LIST and len(set(map(len, rows))) == 1 and not any(map(_is_word, groups))
    is_likely = len(groups) < len(set(rows)) and request.classes != len(set(rows))
    if is_vector or len(groups) < 2 or not (request.has_label_sets or is_likely):
        return None
    return replace(found, names=sorted(group[0] for group in groups.values()))


def _is_word(key: str) -> bool:
    return key not in _FLAGS and key[0].isalpha()
