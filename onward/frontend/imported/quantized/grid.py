"""How a weight's stored integers stand for real numbers: `(code - zero) * scale`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onward.frontend.state import Parameter
from onward.ir import Array, Shape, Value, constant, op, type_of
from onward.ir.ops.codes import limits_of, rounded, trained_codes
from onward.ir.types import FLOAT32
from onward.runtime import Variable, exclusive


@dataclass(frozen=True, eq=False)
class Grid:
    """`scale` and `zero` broadcast to the weight, or have one element for each `block` along `axis`."""

    stored: Array
    scale: Array
    zero: Array
    axis: int = 0
    block: int = 0

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    def decode(self) -> Array:
        real: Array = (self._codes().astype(np.float32) - self._zeros()) * self.steps()
        return real

    def encode(self, real: Array) -> Array:
        """What the file stores for these numbers."""
        codes = np.clip(np.rint(real / self._divisors()) + self._zeros(), *self._limits)
        return self._store(np.where(self.steps() == 0, self._codes(), codes))

    def traced(self, real: Value) -> Value:
        """What the graph reads in place of the stored tensor."""
        return trained_codes(self._traced_codes(real), type_of(self.stored))

    def steps(self) -> Array:
        return self._spread(self.scale)

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """A quantiser leaves a bit unused where some processors would overflow, and so must training."""
        codes, (lowest, highest) = self.stored, limits_of(self.stored.dtype)
        reduced = (-64, 64) if lowest else (0, 127)
        if highest - lowest == 255 and reduced[0] <= codes.min() <= codes.max() <= reduced[1]:
            return reduced
        return lowest, min(highest, 2.0**31 - 128)  # float32 would round the largest int32 up

    def _traced_codes(self, real: Value) -> Value:
        steps = rounded(real.astype(FLOAT32) / constant(self._divisors()))
        return op.Clip(steps + constant(self._zeros()), *map(float, self._limits))

    def _divisors(self) -> Array:
        return np.where((steps := self.steps()) == 0, np.float32(1), steps)

    def _codes(self) -> Array:
        return self.stored

    def _zeros(self) -> Array:
        return self._spread(self.zero)

    def _store(self, codes: Array) -> Array:
        return codes.astype(self.stored.dtype)

    def _spread(self, per_part: Array) -> Array:
        wide = per_part.astype(np.float32)
        if not (self.block and wide.ndim):
            return wide
        return wide.take(np.arange(self.shape[self.axis]) // self.block, self.axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedGrid(Grid):
    """A matrix whose rows are packed several integers to a byte, as its zero points may be."""

    bits: int
    columns: int

    @property
    def shape(self) -> Shape:
        return len(self.scale), self.columns

    def traced(self, real: Value) -> Value:
        matrix = (self._traced_codes(real) - constant(self._zeros())) * constant(self.steps())
        return trained_codes(matrix.astype(self.scale.dtype), type_of(self.stored))

    @cached_property
    def _limits(self) -> tuple[float, float]:
        return 0, 2**self.bits - 1

    def _codes(self) -> Array:
        return self._unpacked(self.stored)[:, : self.columns]

    def _zeros(self) -> Array:
        return self._spread(self._unpacked(self.zero) if self.zero.dtype == np.uint8 else self.zero)

    def _store(self, codes: Array) -> Array:
        padded = self._unpacked(self.stored)
        padded[:, : self.columns] = codes
        shifted = padded.reshape(-1, 8 // self.bits) << np.arange(0, 8, self.bits, dtype=np.uint8)
        packed: Array = shifted.sum(axis=1, dtype=np.uint8)
        return packed.reshape(self.stored.shape)

    def _unpacked(self, packed: Array) -> Array:
        parts = [packed >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        return np.stack(parts, axis=-1).reshape(self.shape[0], -1)


class Master(Parameter):
    """The floats that train in place of a quantised weight. They take no memory until they are written."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._hold(Variable.viewing(grid.stored), FLOAT32)

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def value(self) -> Value:
        self.make_writable()
        return super().value

    def make_writable(self) -> None:
        with exclusive():
            if self.is_view:
                self.variable = Variable.viewing(self.grid.decode())
                super().make_writable()

    def elements(self) -> Array:
        return self.grid.decode() if self.is_view else super().elements()

    def identity(self) -> Array:
        return self.grid.stored if self.is_view else self.grid.encode(self.elements())

    def dither(self, generator: np.random.Generator) -> None:
        """Moves each number to a random place among those that give its integer, where it once came from.

        From the middle, small updates would never change an integer. Now they change their share.
        """
        if np.array_equal(real := self.elements(), self.grid.decode()):
            self.assign(
                real + generator.uniform(-0.49, 0.49, self.shape).astype(np.float32) * self.grid.steps()
            )
