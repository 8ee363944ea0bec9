"""State that a body's nodes change, such as running statistics. It becomes extra inputs and outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from onward.errors import OnwardError
from onward.ir.control import ScanStep, Values
from onward.ir.value import Value


class Cell(NamedTuple):
    read: Callable[[], Value]
    write: Callable[[Value], None]


@dataclass(frozen=True)
class Effects:
    """The cells that one node's bodies may write. Their values follow the node's own inputs and outputs."""

    cells: Sequence[Cell] = ()

    def joined(self, values: Values) -> Values:
        return [*values, *(cell.read() for cell in self.cells)]

    def parted(self, values: Values) -> Values:
        """Undoes `joined`: writes the last values to the cells, and returns the others."""
        own = len(values) - len(self.cells)
        for cell, value in zip(self.cells, values[own:], strict=True):
            cell.write(value)
        return values[:own]

    def carrying(self, step: ScanStep) -> ScanStep:
        def with_cells(carried: Values, slices: Values) -> tuple[Values, Values]:
            following, stacked = step(self.parted(carried), slices)
            return self.joined(following), stacked

        return with_cells

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Restores the cells if reading a body fails, so that none keeps a value from inside it."""
        before = self.joined([])
        try:
            yield
        except OnwardError:
            self.parted(before)
            raise
