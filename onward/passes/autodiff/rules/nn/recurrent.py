"""RNN, GRU and LSTM. Each direction becomes one forward op, whose gradient is one backward op."""

from collections.abc import Sequence

from onward.errors import ShapeError
from onward.ir import Node, TensorType, Value, emit, full, op
from onward.ir.control import stack
from onward.ir.ops.recurrent import BACKWARD, FORWARD, GATES, cells_of, recurrent_forward
from onward.ir.types import INT64
from onward.passes.autodiff.registry import Cotangents, composite, joint

_OPERANDS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


@composite(*GATES)
def _by_direction(node: Node, x: Value, *others: Value | None) -> Sequence[Value]:
    """The reader has put time first already."""
    cells = cells_of(node.op, node.attrs)
    padded = [*others, *[None] * len(_OPERANDS)]
    w, r, b, lengths, h, c, peepholes = padded[: len(_OPERANDS) - 1]
    assert w is not None and r is not None and not node.attrs["layout"]
    shapes = _checked_shapes(node, len(cells), x, r, others)
    b, h, c = (
        full(TensorType(x.dtype, shapes[name]), 0) if given is None else given
        for name, given in (("B", b), ("initial_h", h), ("initial_c", c))
    )
    results = []
    for i, cell in enumerate(cells):
        reverse = i == 1 or node.attrs["direction"] == "reverse"
        y, *last = recurrent_forward(
            cell,
            _reversed(x, lengths) if reverse else x,
            [_direction(weight, i) for weight in (w, r, b)],
            lengths,
            None if peepholes is None else _direction(peepholes, i),
            [_direction(state, i) for state in (h, c)[: cell.states]],
        )
        results.append([(_reversed(y, lengths) if reverse else y), *last])
    ys, *states = zip(*results, strict=True)
    if len(cells) == 1:
        outputs = [ys[0].unsqueeze(1), *(state.unsqueeze(0) for (state,) in states)]
    else:
        outputs = [op.Concat(*(y.unsqueeze(1) for y in ys), axis=1), *map(stack, states)]
    return outputs[: len(node.outputs)]


def _checked_shapes(
    node: Node, directions: int, x: Value, r: Value, others: Sequence[Value | None]
) -> dict[str, tuple[int, ...]]:
    """The shape of each operand. ONNX's inference checks none of them."""
    (_, batch, features), width = x.shape, node.attrs.get("hidden_size", r.shape[-1])
    rows, state = GATES[node.op] * width, (directions, batch, width)
    weights = (directions, rows, features), (directions, rows, width), (directions, 2 * rows)
    shapes = dict(
        zip(_OPERANDS[1:], (*weights, (batch,), state, state, (directions, 3 * width)), strict=True)
    )
    for (name, shape), given in zip(shapes.items(), others, strict=False):
        if given is not None and given.shape != shape:
            raise ShapeError(
                f"{node.op} on {x.type} needs {name} to be {list(shape)}, not {list(given.shape)}"
            )
    return shapes


def _direction(operand: Value, index: int) -> Value:
    return (operand if operand.shape[0] == 1 else operand.slice(0, index, index + 1)).squeeze(0)


def _reversed(sequence: Value, lengths: Value | None) -> Value:
    """Padding stays at the end."""
    steps, batch, _ = sequence.shape
    counts = full(TensorType(INT64, (batch,)), steps) if lengths is None else op.Max(lengths.astype(INT64), 1)
    return op.ReverseSequence(sequence, counts)


@joint(FORWARD)
def _backward_sweep(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    x, w, r, _, lengths, *_ = node.inputs
    results = 1 + node.attrs["cell"].states
    cotangents = [
        full(output.type, 0) if g is None else g
        for output, g in zip(node.outputs[:results], incoming[:results], strict=True)
    ]
    operands = [x, w, r, lengths, *cotangents, *node.outputs[results:]]
    types = [operand.type for operand in node.operands if operand is not lengths]
    found = iter(emit(BACKWARD, operands, node.attrs, types=types))
    return [None if operand is None or operand is lengths else next(found) for operand in node.inputs]
