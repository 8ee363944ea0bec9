"""Recurrent layers as large matmuls over all time steps, around a time loop that does only the recurrence.

With `lengths`, every row still runs to the end. Its states are zeroed in the padding, and no cotangent
enters there, so the backward loop needs no mask.
"""

from collections.abc import Sequence

import numpy as np

from onward.backends.backend import Backend
from onward.backends.portable.cells import BACKWARD_STEPS, FORWARD_STEPS, Recurrence, split
from onward.backends.portable.registry import lowering
from onward.backends.portable.sweep import sweep
from onward.ir import Node, Value, constant, emit, full, op
from onward.ir.control import Values
from onward.ir.ops.recurrent import BACKWARD, FORWARD, Cell
from onward.ir.types import TensorType


@lowering(FORWARD)
def _forward(
    backend: Backend,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value,
    lengths: Value | None,
    peepholes: Value | None,
    *initial: Value,
) -> Sequence[Value]:
    cell: Cell = node.attrs["cell"]
    if not x.shape[1]:  # on an empty batch, ONNX Runtime's GRU aborts the process
        return [full(y.type, 0) for y in node.outputs]
    if len(node.outputs) == 1 + cell.states and backend.has_recurrent_kernel(cell, x, peepholes):
        return _kernel(cell, x, (w, r, b), lengths, initial, peepholes)
    xw = input_gates(cell, x, w, b, lengths)
    layer = Recurrence(cell, cell.factor(r), split(b, 2)[1], peepholes)

    def step(states: Values, slices: Values) -> tuple[Values, Values]:
        following, saved = FORWARD_STEPS[cell.op](layer, slices[0], *states)
        if lengths is None:
            return following, [following[0], *saved]
        following = [state * slices[1] for state in following]
        return following, [*following, *saved]

    if lengths is None:
        last, (y, *saved) = sweep(backend, step, initial, [xw])
    else:
        valid = (_steps(x) < checked_lengths(x, lengths)).astype(x.dtype).expand(node.outputs[0].shape)
        _, stacks = sweep(backend, step, initial, [xw, valid])
        last = [(states * _at_last_step(x, lengths)).sum(0) for states in stacks[: cell.states]]
        y, saved = stacks[0], list(stacks[cell.states :])
    return [y, *last, *saved][: len(node.outputs)]


@lowering(BACKWARD)
def _backward(
    backend: Backend, node: Node, x: Value, w: Value, r: Value, lengths: Value | None, gy: Value, *rest: Value
) -> Sequence[Value]:
    cell: Cell = node.attrs["cell"]
    g_last, (earlier_h, *factors) = rest[: cell.states], rest[cell.states :]
    entering = [gy]
    if lengths is not None:
        entering = [g * _at_last_step(x, lengths) for g in g_last]
        entering[0] += gy.masked(_steps(x) < checked_lengths(x, lengths))
        g_last = tuple(full(g.type, 0) for g in g_last)

    layer = Recurrence(cell, cell.factor(r))

    def step(carried: Values, slices: Values) -> tuple[Values, Values]:
        totals = [g + slices[i] if i < len(entering) else g for i, g in enumerate(carried)]
        return BACKWARD_STEPS[cell.op](layer, slices[len(entering) :], *totals)

    g_initial, gates = sweep(backend, step, g_last, [*entering, *factors], reverse=True)
    input_side, state_side = as_rows(gates[0]), as_rows(gates[-1])
    dx = (cell.factor(input_side) @ cell.factor(w)).reshape(x.shape)
    read = as_rows(without_padding(x, lengths)), as_rows(earlier_h)
    dw, dr = _weight_gradients(cell, cell.factor(input_side), cell.factor(state_side), *read, factors)
    db = op.Concat(_column_sums(input_side), _column_sums(state_side), axis=0)
    has_peepholes = len(node.outputs) > 4 + cell.states
    dp = [_peephole_gradient(gates[0], *factors[-2:])] if has_peepholes else []
    return [dx, dw, dr, db, *dp, *g_initial]


def input_gates(cell: Cell, x: Value, w: Value, b: Value, lengths: Value | None) -> Value:
    """The share of the input and of the bias in the gates of every time step."""
    input_bias, state_bias = split(b, 2)
    bias = input_bias if cell.linear_before_reset else input_bias + state_bias
    rows = cell.factor(as_rows(without_padding(x, lengths)))
    return op.Gemm(rows, cell.factor(w), bias, transB=1).reshape((*x.shape[:2], w.shape[0]))


def _weight_gradients(
    cell: Cell, input_side: Value, state_side: Value, x: Value, h: Value, factors: Values
) -> Values:
    if cell.op != "GRU":  # both sides are the same, and one matmul reads them once
        both = input_side.mT @ cell.factor(op.Concat(x, h, axis=1))
        return emit("Split", [both, [x.shape[1], h.shape[1]]], {"axis": 1}, outputs=2)
    dw, before_reset = input_side.mT @ cell.factor(x), cell.factor(h)
    if cell.linear_before_reset:
        return dw, state_side.mT @ before_reset
    dz, dr, dn = split(state_side, 3)
    after_reset = cell.factor(h * as_rows(factors[-1]))
    return dw, op.Concat(dz.mT @ before_reset, dr.mT @ before_reset, dn.mT @ after_reset, axis=0)


def _peephole_gradient(gates: Value, c: Value, next_c: Value) -> Value:
    di, do, df, _ = split(gates, 4)
    return _column_sums(as_rows(op.Concat(di * c, do * next_c, df * c, axis=-1)))


def as_rows(sequence: Value) -> Value:
    steps, batch, width = sequence.shape
    return sequence.reshape((steps * batch, width))


def _column_sums(matrix: Value) -> Value:
    """A matmul is three times faster than ReduceSum over the leading axis."""
    return (full(TensorType(matrix.dtype, (1, matrix.shape[0])), 1) @ matrix).squeeze(0)


def _steps(x: Value) -> Value:
    return constant(np.arange(x.shape[0]).reshape(-1, 1, 1))


def checked_lengths(x: Value, lengths: Value) -> Value:
    """The look-up fails for a length beyond the sequence, as ONNX Runtime's own kernel does."""
    return constant(np.arange(x.shape[0] + 1)).take(lengths).reshape((1, x.shape[1], 1))


def _at_last_step(x: Value, lengths: Value) -> Value:
    return (_steps(x) + 1).equal(checked_lengths(x, lengths)).astype(x.dtype)


def without_padding(x: Value, lengths: Value | None) -> Value:
    """Padding may hold anything, even NaN, which multiplying by zero would keep."""
    return x if lengths is None else op.Where(_steps(x) < checked_lengths(x, lengths), x, 0)


def _kernel(
    cell: Cell, x: Value, weights: Values, lengths: Value | None, initial: Values, peepholes: Value | None
) -> Sequence[Value]:
    w, r, b, *states = (operand.unsqueeze(0) for operand in (*weights, *initial))
    operands = [x, w, r, b, lengths, *states, None if peepholes is None else peepholes.unsqueeze(0)]
    attrs = cell.attributes() | {"hidden_size": r.shape[-1]}
    y, *last = emit(cell.op, operands, attrs, outputs=1 + cell.states)
    return [y.squeeze(1), *(state.squeeze(0) for state in last)]
