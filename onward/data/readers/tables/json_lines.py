"""JSON Lines, and a JSON array of objects. Nested objects and lists become columns such as a.b and a[0]."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa

from onward.data.readers.limits import MAX_JSON_ARRAY_BYTES
from onward.data.readers.tables.table import (
    CHUNK_CHARACTERS,
    Chunk,
    Table,
    check_width,
    name_key,
    no_rows,
    warn_of_late_columns,
)
from onward.data.text import TextFile
from onward.errors import DataError

Record = dict[str, str | None]

# Numbers stay as they are written, so that they are read as those of a CSV file are.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
_CELLS_AT_ONCE = 1 << 20


def open_json_lines(text: TextFile, decimal: str | None) -> Table:
    """The columns are the keys that occur in the first block, of about two megabytes."""
    _, records, _ = next(_records(text), ((), (), ""))
    if not records:
        raise no_rows()
    names: dict[str, None] = {}
    keys: set[str] = set()
    for record in records:
        # Two spellings in one object are two columns; in two objects, they are one.
        new = [key for key in record if key not in names and name_key(key) not in keys]
        names |= dict.fromkeys(new)
        keys.update(map(name_key, new))
        check_width(len(names))
    return Table(list(names), partial(_chunks, text, list(names), set()), decimal or ".")


def _chunks(text: TextFile, names: list[str], late: set[str]) -> Iterator[Chunk]:
    known, by_key = set(names), {name_key(name): name for name in names}
    step = max(1, _CELLS_AT_ONCE // max(1, len(names)))
    for numbers, records, unit in _records(text):
        for record in records:
            for key in record.keys() - known:
                name = by_key.get(name_key(key), key)
                record.setdefault(name, record[key])
                if name not in known and record[key] is not None:
                    warn_of_late_columns({name}, late)
        for start in range(0, len(records), step):
            some = records[start : start + step]
            columns = {name: _strings([record.get(name) for record in some]) for name in names}
            yield Chunk(columns, numbers[start : start + step], unit)


def _strings(cells: list[str | None]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeError:  # A text that was cut inside an emoji holds a lone surrogate.
        return pa.array([cell and cell.encode(errors="replace").decode() for cell in cells], pa.string())


def _records(text: TextFile) -> Iterator[tuple[list[int], list[Record], str]]:
    for items, unit in _items(text):
        yield list(items), [_record(item, f"{unit} {n}") for n, item in items.items()], unit


def json_objects(text: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row with its place, such as "Line 3". Keys are normalised, and numbers are still text."""
    for items, unit in _items(text):
        for number, item in items.items():
            place = f"{unit} {number}"
            yield place, {name_key(key): value for key, value in _object(item, place).items()}


def _items(text: TextFile) -> Iterator[tuple[dict[int, Any], str]]:
    """Yields groups of rows by their numbers, with the word for what those numbers count."""
    if next(text.blocks(1024), "").lstrip().startswith("["):
        if text.path.stat().st_size > MAX_JSON_ARRAY_BYTES:
            raise DataError(
                f"It is one JSON array of over {MAX_JSON_ARRAY_BYTES >> 20} MiB. Write an object a line."
            )
        yield dict(enumerate(_parse("".join(text.blocks(CHUNK_CHARACTERS)), 1), 1)), "Item"
        return
    numbers = count(1)
    for block in text.blocks(CHUNK_CHARACTERS):
        numbered = zip(block.split("\n")[:-1], numbers, strict=False)
        if lines := {n: line for line, n in numbered if line.strip()}:
            yield {n: _parse(line, n) for n, line in lines.items()}, "Line"


def _parse(content: str, line: int) -> Any:
    way_out = "Write one whole object on each line."
    try:
        return _decode(content.rstrip().removesuffix(","))
    except json.JSONDecodeError as error:
        place = f"Line {line + error.lineno - 1}, character {error.colno},"
        raise DataError(f"{place} is not JSON ({error.msg}). {way_out}") from error
    except RecursionError as error:
        raise DataError(f"Line {line} is nested too deeply. {way_out}") from error


def _object(item: Any, place: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise DataError(f'{place} is not an object. Write each row as {{"column": value, ...}}.')
    return item


def _record(item: Any, place: str) -> Record:
    record: Record = {}
    pending = [(key.strip(), value) for key, value in reversed(_object(item, place).items())]
    while pending:
        name, value = pending.pop()
        if value is None or isinstance(value, str):
            record[name if name.isascii() else name.encode(errors="replace").decode()] = value
        elif isinstance(value, bool):
            record[name] = "true" if value else "false"
        elif isinstance(value, dict):
            pending += [(f"{name}.{key}", inner) for key, inner in reversed(value.items())]
        else:
            check_width(len(value))
            pending += [(f"{name}[{index}]", value[index]) for index in reversed(range(len(value)))]
    return record
