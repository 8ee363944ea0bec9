"""What the tasks share to answer rows of data: running the model, and tables of answers."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from onward.backends import BackendChoice
from onward.data import DataInfo, Samples, batches
from onward.data.schema import Column
from onward.errors import ShapeError
from onward.frontend.inference import jit_for
from onward.frontend.inputs import InputTypes, call_traced, inputs_of, types_of
from onward.frontend.losses.base import float_tensors
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Array, Value
from onward.ir.types import FLOAT32

# A spreadsheet runs a cell that begins like this as a formula, unless it is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@dataclass(frozen=True)
class Predictor:
    """A trained model, and where it runs. `info` describes the data that it was trained on."""

    model: Module
    info: DataInfo | None
    choice: BackendChoice
    batch_size: int

    def run(self, samples: Samples, decode: Callable[[Tensor], Value] | None = None) -> Iterator[Array]:
        """Yields the output that a loss reads, batch by batch. `decode` is compiled with the model."""
        jit = jit_for(self.model, self.choice)

        def traced(types: InputTypes, trace: Trace) -> Tensor:
            scores = float_tensors(call_traced(self.model, types, trace))[0]
            return Tensor(decode(scores) if decode else scores.value.astype(FLOAT32))

        for batch in batches(samples, self.batch_size):
            inputs = inputs_of(self.model, batch.inputs)
            types = types_of(inputs)
            output = jit(tuple(types.items()), partial(traced, types), list(inputs.values()))
            if output.shape[:1] != (len(batch),):
                raise ShapeError(
                    f"The model gives {list(output.shape)} for {len(batch)} rows, not an answer a row."
                )
            yield output


class Origins(NamedTuple):
    """A column with the text or the file that each row was made from."""

    name: str
    cells: Sequence[str]


class Table(NamedTuple):
    header: list[str]
    rows: Iterator[list[Any]]

    def numbered(self, origins: Origins | None) -> "Table":
        """Adds the row numbers and the origins. Columns whose names would clash with those are renamed."""
        last = [origins.name] if origins else []
        header = _output_names(len(self.header)) if {"row", *last} & {*self.header} else self.header
        rows = self.rows
        if origins:
            rows = ([*row, cell] for row, cell in zip(rows, origins.cells, strict=True))
        return Table(["row", *header, *last], ([number, *row] for number, row in enumerate(rows)))


def peek_rows(outputs: Iterator[Array]) -> tuple[Array, Iterator[Array]]:
    """Returns the first row of the batches, and an iterator over all their rows."""
    first = next(outputs)
    return first[0], chain(first, chain.from_iterable(outputs))


def number_columns(info: DataInfo | None) -> list[Column]:
    """The label columns of a table that were learnt as numbers."""
    labels = info.table.labels if info and info.table and not info.class_names else ()
    return [label for label in labels if label.kind == "number"]


def table_of_numbers(outputs: Iterator[Array], info: DataInfo | None) -> Table:
    """One column for each element of a row, named after its label column if it has one."""
    first, rows = peek_rows(outputs)
    names = [column.name for column in number_columns(info)]
    # Going through `str` gives the fewest digits that read back as the same float32.
    cells = ([float(str(number)) for number in row.ravel()] for row in rows)
    return Table(names if len(names) == first.size else _output_names(first.size), cells)


def _output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def write_csv(table: Table, file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_escape_formula, table.header))
    writer.writerows(map(_escape_formula, row) for row in table.rows)


def _write_json_lines(table: Table, file: IO[str]) -> None:
    for row in table.rows:
        cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
        file.write(json.dumps(dict(zip(table.header, cells, strict=True)), ensure_ascii=False) + "\n")


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", "\n")  # the CSV writer quotes only the line feed
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


WRITERS = {".csv": write_csv, ".jsonl": _write_json_lines}
