"""Plans how threads share the matmul in each time step of an LSTM (recurrence.h)."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from onward.backends.cpu.lowerings.arguments import round_up, struct
from onward.backends.cpu.lowerings.onednn import Kind, LibraryKernel, Primitive, Tensor
from onward.backends.cpu.lowerings.sources import source_of
from onward.backends.cpu.machine import Machine
from onward.ir import Array
from onward.ir.ops.kernel import Kernel
from onward.ir.ops.recurrent import GATES
from onward.ir.types import BFLOAT16, FLOAT32

_NAME = "LSTM sweep"
_GATES = GATES["LSTM"]
# Weights up to this many stay in each core's cache, so threads can split the batch and never wait.
_CACHED_WEIGHTS = 1 << 16
# A part needs this many multiplications in a time step to be worth the wait for the other parts.
_WORTH_WAITING = 1 << 15
_MIN_FOR_BFLOAT16 = 32  # units; with fewer, the call costs more than the matmul


@dataclass(frozen=True)
class Recurrence:
    machine: Machine
    batch: int
    width: int
    is_backward: bool
    rounds: bool

    @property
    def siblings(self) -> int:
        """The number of parts that the hidden units are split into. Further threads split the batch."""
        threads, weights = self.machine.threads, _GATES * self.width**2
        wanted = max(-(-weights // _CACHED_WEIGHTS), threads // self.batch)
        most = min(threads, self.width // self.machine.panel_width, self.batch * weights // _WORTH_WAITING)
        counts = [count for count in range(1, max(most, 1) + 1) if threads % count == 0]
        return next((count for count in counts if count >= wanted), counts[-1])

    @property
    def uses_library(self) -> bool:
        """In float32, oneDNN is no faster on the shapes that `benchmarks.kernels` times."""
        return self.rounds and self.machine.bfloat16 and self.width >= _MIN_FOR_BFLOAT16

    def plan(self) -> tuple[list[Array], Kernel]:
        """The `Part` structs of recurrence.h, and the kernel that runs them."""
        machine, parts, primitives, floats = self.machine, [], [], 0
        rows = _ranges(self.batch, 1, min(machine.threads // self.siblings, self.batch))
        for own_rows, units in product(rows, _ranges(self.width, machine.lanes, self.siblings)):
            inner, outer = self._weights(units)
            height, depth, columns = len(own_rows), len(inner), len(outer)
            sizes = depth * round_up(columns, machine.panel_width), height * depth, height * columns
            *starts, floats = np.cumsum([floats, *(round_up(size, 32) for size in sizes)]).tolist()
            primitives.append(self._primitive(height, depth, columns))
            fields = own_rows.start, own_rows.stop, units.start, units.stop, depth, columns, self.rounds
            multiples = np.arange(depth), np.arange(height) * depth, np.arange(height) * columns
            parts.append(struct(*fields, *starts, inner, outer, *multiples, primitives[-1].problem()))
        if self.uses_library and all(primitive.is_fast(machine) for primitive in primitives):
            source = source_of("lstm/lstm.h", machine, '#include "lstm/recurrence_onednn.h"\n')
            return parts, LibraryKernel(_NAME, source, scratch=4 * floats, primitives=tuple(primitives))
        source = source_of("lstm/lstm.h", machine, '#include "lstm/recurrence_tiles.h"\n')
        return parts, Kernel(_NAME, source, scratch=4 * floats)

    def _weights(self, units: range) -> tuple[Array, Array]:
        """The offsets of the right operand's rows and columns in weights of [gates * width, width]."""
        width = self.width
        if self.is_backward:
            return np.arange(_GATES * width) * width, np.array(units)
        return np.arange(width), np.add.outer(np.arange(_GATES) * width, units).ravel() * width

    def _primitive(self, height: int, depth: int, columns: int) -> Primitive:
        weights = Tensor.stored((depth, columns), is_free=True)
        tensors = Tensor.stored((height, depth)), weights, Tensor.stored((height, columns))
        return Primitive(Kind.MATMUL, tensors, BFLOAT16 if self.rounds else FLOAT32, threads=1)


def _ranges(count: int, unit: int, parts: int) -> list[range]:
    """Splits `count` into nearly equal ranges, at multiples of `unit`."""
    cuts = [min(-(-count // unit) * part // parts * unit, count) for part in range(parts + 1)]
    return [range(*bounds) for bounds in pairwise(cuts)]
