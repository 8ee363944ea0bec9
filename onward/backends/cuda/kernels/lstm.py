"""The plain LSTM: sources/lstm.triton loops over time, between large matmuls over all time steps.

It saves the same values as the portable lowering, which handles other cells, peepholes and clipping. Under
mixed precision only the operands of matmuls are rounded.
"""

from collections.abc import Sequence

from onward.backends.backend import Backend
from onward.backends.cuda.calls import GpuKernel, Launch
from onward.backends.cuda.kernels.registry import lowering
from onward.backends.cuda.kernels.sources import count_blocks, dot_precision, padded_size, specialised
from onward.backends.portable.cells import split
from onward.backends.portable.recurrent import as_rows, checked_lengths, without_padding
from onward.ir import DType, Graph, Node, TensorType, Value, emit, full, op
from onward.ir.ops.kernel import call_kernel
from onward.ir.ops.recurrent import BACKWARD, DEFAULT_ACTIVATIONS, FORWARD, Activation, Cell
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT32

_PLAIN = Cell("LSTM", tuple(map(Activation, DEFAULT_ACTIVATIONS["LSTM"])))
_SAVED = 7  # with peepholes there are two more
_MAX_ELEMENTS = 1 << 30  # offsets are int32
_MAX_KEPT_BYTES = 1 << 16  # of the weights that a program keeps for a whole sweep
_ROWS = _UNITS = 16  # the smallest tile of `tl.dot`, since a step's latency is all that counts
_ENOUGH_PROGRAMS = 128


def round_recurrent_matmuls(graph: Graph, low: DType) -> Graph:
    """Tells the lowerings below to multiply in `low`. The portable ones stay in float32."""

    def marked(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        if node.op not in (FORWARD, BACKWARD) or node.outputs[0].dtype != FLOAT32:
            return None
        return emit(
            node.op, inputs, {**node.attrs, "matmul_dtype": low}, types=[y.type for y in node.outputs]
        )

    return graph.rewrite(marked) if any(node.op == FORWARD for node in graph.nodes) else graph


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
) -> Sequence[Value] | None:
    if peepholes is not None or not _has_kernel(node, x, r):
        return None
    low = node.attrs.get("matmul_dtype", x.dtype)
    xw = as_rows(without_padding(x, lengths)).astype(low) @ w.astype(low).mT
    operands = [xw, op.Add(*split(b.astype(FLOAT32), 2)), *initial]
    return _sweep("forward", x, r.astype(low), lengths, operands, [y.type for y in node.outputs])


@lowering(BACKWARD)
def _backward(
    backend: Backend, node: Node, x: Value, w: Value, r: Value, lengths: Value | None, *rest: Value
) -> Sequence[Value] | None:
    if not _has_kernel(node, x, r) or len(rest[3:]) != _SAVED:
        return None
    gy, g_last_h, g_last_c, earlier_h, *factors = rest
    (steps, batch, _), low = x.shape, node.attrs.get("matmul_dtype", x.dtype)
    types = [TensorType(low, (steps * batch, r.shape[0])), g_last_c.type]
    gates, g_c = _sweep("backward", x, r.astype(low), lengths, [gy, g_last_h, g_last_c, *factors], types)
    dw, dr = (gates.mT @ as_rows(read).astype(low) for read in (without_padding(x, lengths), earlier_h))
    dx, g_h = (gates @ w.astype(low)).reshape(x.shape), gates.slice(0, 0, batch) @ r.astype(low)
    db = gates.astype(FLOAT32).sum(0).expand((2, r.shape[0])).reshape((2 * r.shape[0],))
    return [gradient.astype(x.dtype) for gradient in (dx, dw, dr, db, g_h, g_c)]


def _has_kernel(node: Node, x: Value, r: Value) -> bool:
    (steps, batch, _), gates = x.shape, r.shape[0]
    fits = min(*x.shape, *r.shape) > 0 and max(r.size, steps * batch * gates) < _MAX_ELEMENTS
    return bool(node.attrs["cell"] == _PLAIN and x.dtype in (FLOAT32, FLOAT16, BFLOAT16) and fits)


def _sweep(
    direction: str,
    x: Value,
    r: Value,
    lengths: Value | None,
    operands: Sequence[Value],
    types: Sequence[TensorType],
) -> Sequence[Value]:
    (steps, batch, _), width = x.shape, r.shape[1]
    counts = full(TensorType(INT32, (batch,)), steps) if lengths is None else checked_lengths(x, lengths)
    inputs, results = [r, counts, *operands], len(types)
    buffers = list(range(len(inputs) + results))
    if direction == "forward" and results == 3:  # nothing is saved, and those parameters get any buffer
        buffers += [len(inputs)] * _SAVED
    rows, units = _ROWS, padded_size(width)
    if 4 * units**2 * r.dtype.itemsize <= _MAX_KEPT_BYTES:
        calls = [Launch(f"{direction}_sweep", tuple(buffers), (count_blocks(batch, rows),), stages=1)]
    else:
        rows, units = _step_tile(batch, width)
        grid = count_blocks(batch, rows), count_blocks(width, units)
        buffers += [len(inputs) + results, len(inputs) + results + 1]
        types = [*types, TensorType(FLOAT32, (2, batch, width)), TensorType(INT32, grid)]
        calls = [
            Launch(f"{direction}_{'next' if t else 'first'}", tuple(buffers), grid) for t in range(steps)
        ]
    sizes = {"STEPS": steps, "BATCH": batch, "WIDTH": width, "BLOCK_ROWS": rows, "BLOCK_UNITS": units}
    depth = 128 // r.dtype.itemsize
    source = specialised("lstm", **sizes, DEPTH=depth, SAVES=results > 3, PRECISION=dot_precision())
    return call_kernel(GpuKernel(f"LSTM {direction}", source, calls=tuple(calls)), inputs, types)[:results]


def _step_tile(batch: int, width: int) -> tuple[int, int]:
    """Larger tiles read the weights less often, but must leave enough programs."""
    is_large = count_blocks(batch, 2 * _ROWS) * count_blocks(width, 2 * _UNITS) >= _ENOUGH_PROGRAMS
    return (2 * _ROWS, 2 * _UNITS) if is_large else (_ROWS, _UNITS)
