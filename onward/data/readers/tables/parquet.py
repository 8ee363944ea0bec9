"""Parquet files and DataFrames. Structs and lists become columns such as a.b and a[0]."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from onward.data.readers.files import opened
from onward.data.readers.limits import MAX_ROWS
from onward.data.readers.tables.table import Chunk, Table, check_width, no_rows, warn_of_late_columns
from onward.errors import DataError

_CELLS_AT_ONCE, _MOST_ROWS = 1 << 20, 1 << 13


# Yields the rows in batches of at most so many.
_Batches = Callable[[int], Iterable[pa.RecordBatch]]


def open_parquet(path: Path, decimal: str | None) -> Table:
    return _table_of(partial(_batches_in, path), decimal)


def open_frame(frame: Any, decimal: str | None) -> Table:
    """Takes what Arrow can read, as the frames of pandas and Polars. The index of pandas is no column."""
    try:
        table = (
            pa.Table.from_pandas(frame, preserve_index=False) if hasattr(frame, "iloc") else pa.table(frame)
        )
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"Give each column a name of its own, and cells of one type ({error}).") from error
    return _table_of(table.to_batches, decimal)


def _table_of(batches: _Batches, decimal: str | None) -> Table:
    first = next(_chunks(batches, 64, None, set()), None)
    if first is None:
        raise no_rows()
    names = list(first.columns)
    rows = min(_MOST_ROWS, _CELLS_AT_ONCE // max(1, len(names)))
    return Table(names, partial(_chunks, batches, rows, names, set()), decimal or ".")


def _chunks(batches: _Batches, rows: int, names: list[str] | None, late: set[str]) -> Iterator[Chunk]:
    done = 0
    for batch in batches(rows):
        pairs = zip(batch.schema.names, batch.columns, strict=True)
        columns = dict(column for name, cells in pairs for column in _flattened(name.strip(), cells))
        if names is not None:
            warn_of_late_columns(columns.keys() - names, late)
            nothing = pa.nulls(len(batch), pa.string())
            columns = {name: columns.get(name, nothing) for name in names}
        if len(batch):
            yield Chunk(columns, range(done + 1, done + 1 + len(batch)), "Row")
        done += len(batch)


def _batches_in(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
    with opened(path, expected=("parquet",)):
        try:
            with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
                check_width(file.metadata.num_columns)
                if file.metadata.num_rows > MAX_ROWS:
                    raise DataError(f"It has more rows than the limit of {MAX_ROWS:,}. Save a part of it.")
                for batch in file.iter_batches(rows, use_threads=False):
                    batch.validate(full=True)
                    yield batch
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise DataError(f"It is damaged, or not Parquet ({cause}). Save it again.") from error


def _flattened(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    kind = cells.type
    if pa.types.is_dictionary(kind):
        yield from _flattened(name, cells.dictionary_decode())
    elif pa.types.is_struct(kind):
        for field, inner in zip(kind, cells.flatten(), strict=True):
            yield from _flattened(f"{name}.{field.name}", inner)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        starts, items = np.cumsum(lengths) - lengths, cells.flatten()
        check_width(int(lengths.max(initial=0)))
        for index in range(lengths.max(initial=0)):
            column = items.take(pa.array(starts + index, mask=lengths <= index))
            yield from _flattened(f"{name}[{index}]", column)
    elif pa.types.is_floating(kind) or pa.types.is_integer(kind):
        yield name, cells
    else:
        try:
            yield name, cells.cast(pa.string())
        except pa.ArrowException:  # Bytes and maps become an empty column, which is left out later.
            yield name, pa.nulls(len(cells), pa.string())
