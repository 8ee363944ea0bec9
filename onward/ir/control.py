"""Building If, Scan and Loop from Python functions, which may read any value from outside.

As in ONNX, a *trip* is one iteration. A Scan walks axis 0 of all its operands in one direction. After its own
outputs, a Scan or a Loop gives a *tape* for each carried value: what it held at the start of each trip. A
Loop's last carried value counts its trips. The gradient reads both; lowering drops them if nothing does.
"""

from collections.abc import Callable, Sequence

from onward.errors import ShapeError
from onward.ir.bodies import close, hoist, trace
from onward.ir.builder import emit, op
from onward.ir.constants import array_of
from onward.ir.types import BOOL, INT64, UNKNOWN, DType, TensorType
from onward.ir.value import Node, Value, constant, full, placeholder

Values = Sequence[Value]
# (carried values, one slice of each sequence) -> (next carried values, values to stack)
ScanStep = Callable[[Values, Values], tuple[Values, Values]]
# (number of the trip, carried values) -> (whether to go on, next carried values, values to stack)
LoopStep = Callable[[Value, Values], tuple[Value, Values, Values]]


class ChangingShapeError(ShapeError):
    """A carried value leaves a trip with another shape than it came with."""


def branch(condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    """With a static condition, the other function is never called."""
    condition = as_scalar(condition, BOOL, "the condition of an If")
    if condition.static:
        return then() if array_of(condition).item() else otherwise()
    traces = trace(then, []), trace(otherwise, [])
    types, others = ([result.type for result in traced.results] for traced in traces)
    if types != others:
        raise ShapeError(
            f"the branches of an If give {_listed(types)} and {_listed(others)}; when the condition depends "
            "on the data, both must give the same shapes"
        )
    (then_branch, else_branch), captured = close(*traces)
    attrs = {"then_branch": then_branch, "else_branch": else_branch, "captured": len(captured)}
    return emit("If", [condition, *captured], attrs, types=types)


def scan(
    step: ScanStep, initial: Values, sequences: Values, *, reverse: bool = False
) -> tuple[Values, Values]:
    """The last carried values and the stacks. In reverse, the stacks still line up with the sequences."""
    carried, length = len(initial), length_of(sequences)

    def body(*formals: Value) -> Values:
        following, stacked = step(formals[:carried], formals[carried:])
        check_carried(initial, following)
        return [*following, *stacked, *formals[:carried]]

    traced = trace(body, [*(placeholder(value.type) for value in initial), *map(slice_like, sequences)])
    stacks = [_stack_type(length, value) for value in traced.results[carried:]]
    if length == 0:
        return initial, [full(type_, 0) for type_ in stacks[: len(stacks) - carried]]
    (closed,), captured = close(hoist(traced))
    attrs = {"body": closed, "captured": len(captured), "num_scan_inputs": len(sequences)}
    if reverse:
        attrs["scan_input_directions"] = [1] * len(sequences)
        attrs["scan_output_directions"] = [1] * len(stacks) or None
    types = [*(value.type for value in initial), *stacks]
    outputs = emit("Scan", [*initial, *sequences, *captured], attrs, types=types)
    return outputs[:carried], outputs[carried : len(outputs) - carried]


def unrolled(
    step: ScanStep, initial: Values, sequences: Values, *, reverse: bool = False
) -> tuple[Values, Values]:
    """What `scan` computes, with the nodes of the step repeated for each trip."""
    order = slice(None, None, -1 if reverse else 1)
    pieces = [rows_of(sequence) for sequence in sequences]
    carried, rows = initial, []
    for trip in range(length_of(sequences))[order]:
        carried, row = step(carried, [piece[trip] for piece in pieces])
        rows.append(row)
    return carried, [stack(column) for column in zip(*rows[order], strict=True)]


def loop(
    step: LoopStep, limit: Value, condition: Value, initial: Values, length: int = UNKNOWN
) -> tuple[Values, Values]:
    """The last carried values and the stacks. Unless `length` states the trips, read those with `row_of`."""
    carried = len(initial)

    def body(trip: Value, _: Value, *formals: Value) -> Values:
        going, following, stacked = step(trip, formals[:carried])
        check_carried(initial, following)
        return [going, *following, formals[carried] + 1, *stacked, *formals[:carried]]

    start = [limit, condition, *initial, constant(0, INT64)]
    head = [TensorType(INT64, ()), TensorType(BOOL, ())]
    traced = trace(body, [placeholder(type_) for type_ in (*head, *(value.type for value in start[2:]))])
    (closed,), captured = close(hoist(traced))
    types = [value.type for value in start[2:]]
    types += [_stack_type(length, value) for value in traced.results[carried + 2 :]]
    outputs = emit("Loop", [*start, *captured], {"body": closed, "captured": len(captured)}, types=types)
    return outputs[:carried], outputs[carried + 1 : len(outputs) - carried]


def as_scalar(value: Value, dtype: DType, role: str) -> Value:
    if value.size != 1 or value.dtype != dtype:
        raise ShapeError(f"{role} must be one {dtype}, not {value.type}")
    return value.reshape(())


def row_of(stacked: Value, trip: Value) -> Value:
    return emit("Gather", [stacked, trip], types=[TensorType(stacked.dtype, stacked.shape[1:])])[0]


def carried_count(node: Node) -> int:
    """How many values a Scan or a Loop carries from trip to trip."""
    return len(node.inputs) - int(node.attrs["captured"] + node.attrs.get("num_scan_inputs", 2))


def length_of(sequences: Values) -> int:
    lengths = {sequence.shape[:1] for sequence in sequences}
    if len(lengths) != 1 or () in lengths:
        raise ShapeError(f"a Scan needs sequences of one length, not {_listed([s.type for s in sequences])}")
    return lengths.pop()[0]


def slice_like(sequence: Value) -> Value:
    """A placeholder for one slice of the sequence."""
    return placeholder(TensorType(sequence.dtype, sequence.shape[1:]))


def stack(rows: Values) -> Value:
    whole = source_of(rows)
    return op.Concat(*(row.unsqueeze(0) for row in rows), axis=0) if whole is None else whole


def rows_of(sequence: Value) -> Values:
    length = sequence.shape[0]
    parts = emit("Split", [sequence, [1] * length], outputs=length) if length else ()
    return [part.squeeze(0) for part in parts]


def source_of(rows: Values) -> Value | None:
    """The value that `rows_of` took apart into just these rows, if there is one."""
    parts = tuple(node.operands[0] for row in rows if (node := row.made_by("Squeeze")))
    split = parts[0].made_by("Split") if parts and len(parts) == len(rows) else None
    if split is None or split.outputs != parts or split.attrs["axis"] != 0:
        return None
    whole = split.operands[0]
    return whole if all((len(rows), *row.shape) == whole.shape for row in rows) else None


def _stack_type(length: int, row: Value) -> TensorType:
    return TensorType(row.dtype, (length, *row.shape))


def check_carried(initial: Values, following: Values) -> None:
    before, after = [value.type for value in initial], [value.type for value in following]
    if before != after:
        raise ChangingShapeError(f"a trip turns the carried {_listed(before)} into {_listed(after)}")


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"
