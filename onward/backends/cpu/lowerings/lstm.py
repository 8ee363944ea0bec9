"""The plain LSTM: one kernel loops over time (lstm.h), between large matmuls over all time steps.

It saves the same values as the portable lowering, which handles other cells, peepholes and clipping.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS, arguments, round_up, source_of, struct
from onward.backends.cpu.lowerings.onednn import Kind, LibraryKernel, Primitive, Tensor
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.backends.portable.recurrent import as_rows, checked_lengths, input_gates, without_padding
from onward.ir import Array, Node, TensorType, Value, full, op
from onward.ir.control import Values
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.ops.recurrent import BACKWARD, DEFAULT_ACTIVATIONS, FORWARD, GATES, Activation, Cell
from onward.ir.types import BFLOAT16, FLOAT32, INT64

_PLAIN = Cell("LSTM", tuple(map(Activation, DEFAULT_ACTIVATIONS["LSTM"])))
_FACTORS = 6  # saved for the backward pass; with peepholes there are two more
_NAME = "LSTM sweep"
_GATES = GATES["LSTM"]
# Weights up to this many stay in each core's cache, so threads can split the batch and never wait.
_CACHED_WEIGHTS = 1 << 16
# A part needs this many multiplications in a time step to be worth the wait for the other parts.
_WORTH_WAITING = 1 << 15
_MIN_FOR_BFLOAT16 = 32  # units; with fewer, the call costs more than the matmul


@lowering(FORWARD)
def _forward(
    machine: Machine,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value,
    lengths: Value | None,
    peepholes: Value | None,
    *initial: Value,
) -> Values | None:
    if peepholes is not None or not _has_kernel(node, x, r):
        return None
    operands = [input_gates(node.attrs["cell"], x, w, b, lengths), *initial]
    return _sweep(machine, node, r, lengths, operands, [y.type for y in node.outputs])


@lowering(BACKWARD)
def _backward(
    machine: Machine, node: Node, x: Value, w: Value, r: Value, lengths: Value | None, *rest: Value
) -> Values | None:
    if not _has_kernel(node, x, r) or len(rest[4:]) != _FACTORS:
        return None
    gy, g_last_h, g_last_c, earlier_h, *factors = rest
    (steps, batch, _), rows = x.shape, r.shape[0]
    types = [TensorType(FLOAT32, shape) for shape in ((steps * batch, rows), (batch, rows))]
    operands = [gy, g_last_h, g_last_c, *factors]
    gates, biases, *g_initial = _sweep(machine, node, r, lengths, operands, [*types, *[g_last_h.type] * 2])
    factor = node.attrs["cell"].factor
    dw, dr = (factor(gates).mT @ factor(as_rows(read)) for read in (without_padding(x, lengths), earlier_h))
    dx = (factor(gates) @ factor(w)).reshape(x.shape)
    return [dx, dw, dr, op.Concat(*[biases.sum(0)] * 2, axis=0), *g_initial]


def _has_kernel(node: Node, x: Value, r: Value) -> bool:
    (_, batch, _), gates = x.shape, r.shape[0]
    fits = min(*x.shape, *r.shape) > 0 and r.size + batch * gates < MAX_ELEMENTS // 4
    return bool(replace(node.attrs["cell"], rounds=False) == _PLAIN and x.dtype == FLOAT32 and fits)


def _sweep(
    machine: Machine, node: Node, r: Value, lengths: Value | None, operands: Values, types: list[TensorType]
) -> Values:
    x, backward, cell = node.operands[0], node.op == BACKWARD, node.attrs["cell"]
    (steps, batch, _), width = x.shape, r.shape[1]
    shared = Recurrence(machine, batch, width, backward, cell.rounds)
    parts, kernel = shared.plan()
    fields = steps, batch, width, backward, len(types) > 3, len(parts), shared.siblings
    sizes = arguments(*fields, struct(*parts))  # the parts differ in size, so `ITEM` finds them in a table
    counts = full(TensorType(INT64, (batch,)), steps) if lengths is None else checked_lengths(x, lengths)
    return call_kernel(kernel, [sizes, cell.factor(r), counts, *operands], types)


@dataclass(frozen=True)
class Recurrence:
    """Plans how threads share the matmul in each time step (recurrence.h)."""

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
