"""How a table's columns, or a mask's pixels, become inputs and targets. It is stored with the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

ColumnKind = Literal["number", "integer", "category", "string", "text", "image"]
# What becomes of an empty cell among numbers: an error, the column's `fill`, or NaN for the model to handle.
Gaps = Literal["refuse", "fill", "keep"]


@dataclass(frozen=True)
class Column:
    """A number becomes (value - mean) / std, and a category one-hot. A string goes to the model as it is.

    ``input`` is the model's input that takes this column alone. Other columns are concatenated into "x".
    """

    name: str
    kind: ColumnKind = "number"
    mean: float = 0.0
    std: float = 1.0
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    input: str | None = None

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "category" else 1

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Column":
        mean, std, fill = (float(fields[key]) for key in ("mean", "std", "fill"))
        if fields["kind"] not in get_args(ColumnKind) or not (std > 0 and abs(mean) + abs(fill) < 1e39):
            raise ValueError(f"the column {fields['name']!r}")
        input_ = None if fields["input"] is None else str(fields["input"])
        categories = tuple(map(str, fields["categories"]))
        return cls(str(fields["name"]), fields["kind"], mean, std, fill, categories, input_)


@dataclass(frozen=True)
class Schema:
    """A label of the kind "category" holds classes, whose names are in `DataInfo`."""

    columns: tuple[Column, ...]
    labels: tuple[Column, ...] = ()
    gaps: Gaps = "refuse"
    # If one column lists several labels in each cell: its name, and what separates them.
    label_set: tuple[str, str] | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Schema":
        columns, labels = (tuple(map(Column.from_fields, fields[key])) for key in ("columns", "labels"))
        if not columns or fields["gaps"] not in get_args(Gaps):
            raise ValueError("the table")
        column, separator = map(str, fields.get("label_set") or ("", ""))
        return cls(columns, labels, fields["gaps"], (column, separator) if column else None)


@dataclass(frozen=True)
class MaskCoding:
    """`colours` has each class's 0xRRGGBB. A pixel is looked up by its colour, or else by its palette index.

    `void` is the pixel that does not count. With `is_soft`, any grey is the nearer of black and white.
    """

    colours: tuple[int, ...]
    by_index: bool = False
    void: int | None = None
    is_soft: bool = False

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "MaskCoding":
        void = None if fields["void"] is None else int(fields["void"])
        return cls(
            tuple(map(int, fields["colours"])), bool(fields["by_index"]), void, bool(fields["is_soft"])
        )
