"""Loop. It becomes a Scan if its trips can be counted, is unrolled if its shapes change, or else is kept."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import onnx_ir

from onward.errors import ModelError, UnsupportedError
from onward.ir.bodies import close, hoist, trace
from onward.ir.constants import array_of, scalar_of
from onward.ir.control import ChangingShapeError, Values, as_scalar, check_carried, loop, rows_of, stack
from onward.ir.inference import DynamicShapeError
from onward.ir.reading.effects import Effects
from onward.ir.reading.opsets.control import read_subgraph
from onward.ir.reading.reader import Bundle, Imported, Reader, SourceNode, declared_type, importer
from onward.ir.reading.trip_count import ClosedLoop, as_scan
from onward.ir.schema import RESHAPES
from onward.ir.types import BOOL, INT64, UNKNOWN, TensorType
from onward.ir.value import Value, constant, placeholder

_MAX_UNROLLED = 512


@importer("Loop")
def _loop(source: SourceNode, limit: Value | None = None, condition: Value | None = None) -> Values:
    limit = constant(np.iinfo(INT64).max) if limit is None else as_scalar(limit, INT64, "the trip count")
    condition = constant(True) if condition is None else as_scalar(condition, BOOL, "the condition")
    initial = [source.operand(i) for i in range(2, len(source.inputs))]
    if len(source.attrs["body"].outputs) <= len(initial):
        raise ModelError("the body of a Loop must give its condition and every carried value")
    effects = source.reader.effects(source.node)
    try:
        with effects.undone_on_error():
            return _rolled(source, effects, limit, condition, initial)
    except (ChangingShapeError, DynamicShapeError) as reason:
        unrolled = _unrolled(source, limit, condition, initial)
        if unrolled is None:
            raise UnsupportedError(
                f"the shapes in this Loop change from trip to trip ({reason}). Such a Loop is unrolled, so "
                f"it needs 1 to {_MAX_UNROLLED} trips, known at compile time; or cut the model there"
            ) from None
        return unrolled


def _rolled(source: SourceNode, effects: Effects, limit: Value, condition: Value, initial: Values) -> Values:
    body: onnx_ir.Graph = source.attrs["body"]
    count = len(initial)
    # PyTorch carries lists to which each trip appends, and tf2onnx carries weights that never change.
    lists = {i: x for i, x in enumerate(initial) if isinstance(x, Bundle) and _is_appended_to(body, i)}
    changing = [i for i in range(count) if i not in lists and not is_passed_on(body, i)]
    start = effects.joined([initial[i] for i in changing])
    if any(isinstance(value, Bundle) for value in start):
        raise ChangingShapeError("it carries a sequence")

    def step(trip: Value, *carried: Value) -> Values:
        given = dict(enumerate(initial)) | dict(zip(changing, effects.parted(carried), strict=True))
        given |= dict.fromkeys(lists, Bundle([]))
        going, *results = _read_trip(_with_row_slices(source.reader), body, trip, list(given.values()))
        following = effects.joined([results[i] for i in changing])
        check_carried(start, following)
        appended = [cast(Bundle, results[i]).items[0] for i in lists]
        return [going, *following, *appended, *results[count:]]

    formals = [placeholder(type_) for type_ in (TensorType(INT64, ()), *(value.type for value in start))]
    (closed,), captured = close(hoist(trace(step, formals)))
    length = _declared_length(source.reader, source.node.outputs[count:])
    results = iter(_repeated(ClosedLoop(closed, limit, condition, start, captured), length))
    ends = effects.parted([next(results) for _ in start])
    last = dict(enumerate(initial)) | dict(zip(changing, ends, strict=True))
    last |= {i: Bundle([*sequence.items, *rows_of(next(results))]) for i, sequence in lists.items()}
    return [*last.values(), *results]


def _repeated(rolled: ClosedLoop, length: int) -> Values:
    if (results := as_scan(rolled)) is not None:
        return results
    last, stacks = loop(rolled.step, rolled.limit, rolled.condition, rolled.initial, length)
    return [*last, *stacks]


def _unrolled(source: SourceNode, limit: Value, going: Value, carried: Values) -> Values | None:
    rows: list[Values] = []
    while limit.static and going.static:
        if len(rows) >= array_of(limit) or not array_of(going):
            return [*carried, *map(stack, zip(*rows, strict=True))] if rows else None
        if len(rows) == _MAX_UNROLLED:
            return None
        going, *results = _read_trip(source.reader, source.attrs["body"], constant(len(rows), INT64), carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return None


def _read_trip(reader: Reader, body: onnx_ir.Graph, trip: Value, carried: Values) -> list[Value]:
    """ONNX Runtime hands over the trip and the condition with one axis if the body declares them so."""
    head = [
        value.reshape((1,)) if formal.shape is not None and formal.shape.rank() == 1 else value
        for value, formal in zip((trip, constant(True)), body.inputs, strict=False)
    ]
    going, *results = read_subgraph(reader, body, [*head, *carried])
    return [as_scalar(going, BOOL, "the condition that the body gives"), *results]


def is_passed_on(body: onnx_ir.Graph, position: int) -> bool:
    """Whether each trip hands on this carried value as it came."""
    value: onnx_ir.Value | None = body.outputs[1 + position]
    while value is not None and (node := value.producer()) is not None and node.op_type == "Identity":
        value = node.inputs[0]
    return value in body.inputs[2 + position : 3 + position]


def _is_appended_to(body: onnx_ir.Graph, position: int) -> bool:
    """Whether a trip adds one item to the end of this carried value, and does nothing else with it."""
    result = body.outputs[1 + position]
    node = result.producer()
    if node is None or node.op_type != "SequenceInsert" or any(node.inputs[2:]) or result.uses():
        return False
    formal = node.inputs[0]
    is_own = formal in body.inputs[2 + position : 3 + position]
    return formal is not None and is_own and len(formal.uses()) == 1 and not formal.is_graph_output()


def _declared_length(reader: Reader, stacks: Sequence[onnx_ir.Value]) -> int:
    """For trips that depend on data. A stack of unknown length can only be an output of the graph."""
    for type_ in map(declared_type, stacks):
        if type_ is not None and type_.shape and reader.trust_shapes:
            return type_.shape[0]
    return UNKNOWN


def _with_row_slices(reader: Reader) -> Reader:
    """A reader for which `x[i : i + 1]` has a known shape, though `i` is not known."""

    def override(source: SourceNode) -> Imported:
        row = _row_slice(source) if source.op == "Slice" and len(source.inputs) > 2 else None
        return reader.override(source) if row is None and reader.override else row

    inner = reader.nested({})
    inner.override = override
    return inner


def _row_slice(source: SourceNode) -> Value | None:
    x, start, stop, axes, steps = (source.operand(0), source.operand(1), *map(source.optional, (2, 3, 4)))
    axis, step = 0 if axes is None else scalar_of(axes), 1 if steps is None else scalar_of(steps)
    if stop is None or start.static or start.size != 1 or axis is None or step != 1:
        return None
    (base, offset), (other_base, other_offset) = _base_and_offset(start), _base_and_offset(stop)
    return x.take(start, int(axis)) if base is other_base and other_offset == offset + 1 else None


def _base_and_offset(index: Value) -> tuple[Value, float]:
    if node := index.made_by("Identity", *RESHAPES):
        return _base_and_offset(node.operands[0])
    if node := index.made_by("Add"):
        for operand, other in (node.operands, node.operands[::-1]):
            if (addend := scalar_of(other)) is not None:
                base, offset = _base_and_offset(operand)
                return base, offset + addend
    return index, 0
