"""The interface that every table format implements: named columns, read in chunks of rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from onward.data.readers.files import listed
from onward.data.readers.limits import MAX_COLUMNS
from onward.errors import DataError, warn

CHUNK_CHARACTERS = 1 << 21
_SPACING = re.compile(r"[\s_.\-\ufeff]+")


@dataclass(frozen=True)
class Chunk:
    """Columns of strings or numbers. `numbers` has each row's line or row number, for messages."""

    columns: dict[str, pa.Array]
    numbers: Sequence[int]
    unit: str = "Line"

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int, column: str) -> str:
        return f"{self.unit} {self.numbers[row]}, column {column!r},"


@dataclass(frozen=True)
class Table:
    """`chunks` reads the file again each time that it is called."""

    names: Sequence[str]
    chunks: Callable[[], Iterator[Chunk]]
    decimal: str = "."

    def __post_init__(self) -> None:
        check_width(len(self.names))
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise DataError(f"It has several columns called {listed(twice)}. Give each its own name.")

    def find(self, name: str) -> str | None:
        """The column that `name` means, in any letter case and with any spacing."""
        found = self._by_key.get(name_key(name), [])
        if len(found) > 1 and name.strip() not in found:
            raise DataError(f"Both of the columns {listed(found)} could be {name!r}. Rename one.")
        return name.strip() if len(found) > 1 else next(iter(found), None)

    def named(self, name: str) -> str | None:
        """Like `find`, but for the value of a flag, which may also be a column's number from 1."""
        found = self.find(name)
        if found is None and re.fullmatch(r"[1-9][0-9]{0,8}", name):
            return next(iter(self.names[int(name) - 1 :]), None)
        return found

    def require(self, name: str, why: str) -> str:
        found = self.named(name) if why.startswith("--") else self.find(name)
        if found is None:
            raise DataError(
                f"It has no column {name!r}, which {why}. Its columns are {listed(self.names, 20)}. "
                "Correct the name, or add the column."
            )
        return found

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(name_key(name), []).append(name)
        return found


def name_key(name: str) -> str:
    """Normalises a column's name, so that letter case, spaces and punctuation do not matter."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"It has more columns than the limit of {MAX_COLUMNS:,}. Save such rows as .npz.")


def warn_of_late_columns(late: set[str], seen: set[str]) -> None:
    """Warns once for each file, as the names pile up in `seen`."""
    if late and not seen:
        warn(f"The first rows lack {listed(sorted(late))}, so that is left out. Put a complete row first.")
    seen |= late


def no_rows() -> DataError:
    return DataError("It is empty: it has no rows of data. Give at least one.")
