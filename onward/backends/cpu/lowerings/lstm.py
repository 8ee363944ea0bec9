"""The plain LSTM: one kernel loops over time (lstm.h), between large matmuls over all time steps.

It saves the same values as the portable lowering, which handles other cells, peepholes and clipping.
"""

from collections.abc import Sequence
from dataclasses import replace

from onward.backends.cpu.lowerings.arguments import MAX_ELEMENTS, arguments, listed
from onward.backends.cpu.lowerings.recurrence import Recurrence
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.backends.portable.recurrent import as_rows, checked_lengths, input_gates, without_padding
from onward.ir import Node, TensorType, Value, full, op
from onward.ir.ops.kernel import call_kernel
from onward.ir.ops.recurrent import BACKWARD, DEFAULT_ACTIVATIONS, FORWARD, Activation, Cell
from onward.ir.types import FLOAT32, INT64

_PLAIN = Cell("LSTM", tuple(map(Activation, DEFAULT_ACTIVATIONS["LSTM"])))
_FACTORS = 6  # saved for the backward pass; with peepholes there are two more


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
) -> Sequence[Value] | None:
    if peepholes is not None or not _has_kernel(node, x, r):
        return None
    operands = [input_gates(node.attrs["cell"], x, w, b, lengths), *initial]
    return _sweep(machine, node, x, r, lengths, operands, [y.type for y in node.outputs])


@lowering(BACKWARD)
def _backward(
    machine: Machine, node: Node, x: Value, w: Value, r: Value, lengths: Value | None, *rest: Value
) -> Sequence[Value] | None:
    if not _has_kernel(node, x, r) or len(rest[4:]) != _FACTORS:
        return None
    gy, g_last_h, g_last_c, earlier_h, *factors = rest
    (steps, batch, _), rows = x.shape, r.shape[0]
    types = [TensorType(FLOAT32, shape) for shape in ((steps * batch, rows), (batch, rows))]
    operands = [gy, g_last_h, g_last_c, *factors]
    gates, biases, *g_initial = _sweep(machine, node, x, r, lengths, operands, [*types, *[g_last_h.type] * 2])
    factor = node.attrs["cell"].factor
    dw, dr = (factor(gates).mT @ factor(as_rows(read)) for read in (without_padding(x, lengths), earlier_h))
    dx = (factor(gates) @ factor(w)).reshape(x.shape)
    return [dx, dw, dr, op.Concat(*[biases.sum(0)] * 2, axis=0), *g_initial]


def _has_kernel(node: Node, x: Value, r: Value) -> bool:
    (_, batch, _), gates = x.shape, r.shape[0]
    fits = min(*x.shape, *r.shape) > 0 and r.size + batch * gates < MAX_ELEMENTS // 4
    return bool(replace(node.attrs["cell"], rounds=False) == _PLAIN and x.dtype == FLOAT32 and fits)


def _sweep(
    machine: Machine,
    node: Node,
    x: Value,
    r: Value,
    lengths: Value | None,
    operands: Sequence[Value],
    types: Sequence[TensorType],
) -> Sequence[Value]:
    (steps, batch, _), width, backward, cell = x.shape, r.shape[1], node.op == BACKWARD, node.attrs["cell"]
    shared = Recurrence(machine, batch, width, backward, cell.rounds)
    parts, kernel = shared.plan()
    sizes = arguments(
        steps, batch, width, backward, len(types) > 3, len(parts), shared.siblings, listed(parts)
    )
    counts = full(TensorType(INT64, (batch,)), steps) if lengths is None else checked_lengths(x, lengths)
    return call_kernel(kernel, [sizes, cell.factor(r), counts, *operands], types)
