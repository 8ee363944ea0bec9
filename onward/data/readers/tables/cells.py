"""What the cells of a column hold: numbers as people write them, or text."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onward.ir import Array

_MISSING = pa.array(["", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"])
_LONGEST_NUMBER = 64
_YES, _NO = pa.array(["yes", "y", "t"]), pa.array(["no", "n", "f"])


def _number_pattern(point: str, group: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)"
    return rf"^[+-]?(?:(?:{whole}(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][+-]?[0-9]+)?|inf|infinity)$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_MATCHERS = {mark: re.compile(pattern).match for mark, pattern in _PATTERNS.items()}


def read_numbers(cells: pa.Array, decimal: str) -> tuple[Array, Array]:
    """Returns the values, with NaN for any other cell, and a mask of those others that are not empty."""
    if decimal == "." or not pa.types.is_string(cells.type):
        with suppress(pa.ArrowInvalid):
            cells[:8].cast(pa.float64(), safe=False)  # a cast that fails is slow, so text should fail early
            return _floats(cells), np.zeros(len(cells), bool)
    plain = _plain(cells)
    is_number = pc.match_substring_regex(plain, _PATTERNS[decimal])
    digits = pc.if_else(is_number, plain, None)
    for mark in (" ", "'", "," if decimal == "." else "."):
        digits = pc.replace_substring(digits, mark, "")
    values = _floats(pc.replace_substring(digits, ",", "."))
    known = pc.or_(is_number, pc.is_in(plain, _MISSING))
    return values, ~known.to_numpy(zero_copy_only=False)


def yes_no_as_numbers(cells: pa.Array) -> pa.Array:
    if not pa.types.is_string(cells.type):
        return cells
    plain = _plain(cells)
    return pc.if_else(pc.is_in(plain, _YES), "1", pc.if_else(pc.is_in(plain, _NO), "0", cells))


def _plain(cells: pa.Array) -> pa.Array:
    plain = pc.utf8_trim_whitespace(cells.fill_null(""))
    plain = pc.if_else(pc.greater(pc.binary_length(plain), _LONGEST_NUMBER), "text", plain)
    if not pc.all(pc.string_is_ascii(plain)).as_py():
        plain = pc.replace_substring(pc.utf8_normalize(plain, "NFKC"), "\N{MINUS SIGN}", "-")
    plain = pc.ascii_lower(plain)
    return pc.if_else(pc.equal(plain, "true"), "1", pc.if_else(pc.equal(plain, "false"), "0", plain))


def _floats(cells: pa.Array) -> Array:
    values: Array = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def as_strings(cells: pa.Array) -> pa.Array:
    return cells.cast(pa.string()).fill_null("")


def distinct(cells: pa.Array) -> tuple[list[str], Array]:
    """Returns the distinct texts in order of appearance, and each cell's index among them."""
    encoded = as_strings(cells).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def decimal_marks(cell: str) -> list[str]:
    """The decimal marks under which this text is a number. 1,234 is one under both."""
    plain = cell.strip().replace("\N{NO-BREAK SPACE}", " ").replace("\N{MINUS SIGN}", "-")
    return [mark for mark, matches in _MATCHERS.items() if matches(plain)]


def vote_on_decimal(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """Returns the decimal mark of most unambiguous numbers, and the first ambiguous number."""
    votes, either = {".": 0, ",": 0}, None
    for cell in cells:
        if "." in cell or "," in cell:
            marks = decimal_marks(cell)
            if len(marks) == 1:
                votes[marks[0]] += 1
            either = either or (cell if len(marks) == 2 else None)
    return (max(votes, key=votes.__getitem__) if any(votes.values()) else None), either
