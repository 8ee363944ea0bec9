"""If and Scan."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir

from onward.errors import ModelError
from onward.ir.builder import op
from onward.ir.control import ScanStep, Values, branch, length_of, scan
from onward.ir.inference import DynamicShapeError
from onward.ir.ops.indexing import flipped
from onward.ir.reading.effects import Effects
from onward.ir.reading.reader import Bundle, Reader, SourceNode, importer
from onward.ir.value import Value, constant


def read_subgraph(reader: Reader, body: onnx_ir.Graph, arguments: Values) -> list[Value]:
    """Old files list a body's initializers among its inputs."""
    formals = [formal for formal in body.inputs if formal.const_value is None]
    if len(formals) != len(arguments):
        raise ModelError(f"its body takes {len(formals)} inputs and gets {len(arguments)}")
    return reader.nested(dict(zip(formals, arguments, strict=True))).read(body)


@importer("If")
def _if(source: SourceNode, condition: Value) -> Values:
    effects = source.reader.effects(source.node)
    before = effects.joined([])

    def read(name: str) -> Values:
        effects.parted(before)
        results = read_subgraph(source.reader, source.attrs[name], [])
        if not condition.static and any(isinstance(result, Bundle) for result in results):
            raise DynamicShapeError("this If gives a sequence, so its condition must not depend on the data")
        return effects.joined(results)

    with effects.undone_on_error():
        return effects.parted(branch(condition, partial(read, "then_branch"), partial(read, "else_branch")))


@importer("Scan")
def _scan(source: SourceNode) -> Values:
    operands = [source.operand(i) for i in range(source.opset < 9, len(source.inputs))]
    count, effects = len(operands) - source.attrs["num_scan_inputs"], source.reader.effects(source.node)

    def step(carried: Values, slices: Values) -> tuple[Values, Values]:
        results = read_subgraph(source.reader, source.attrs["body"], [*carried, *slices])
        return results[:count], results[count:]

    with effects.undone_on_error():
        run = _batched_scan if source.opset < 9 else _scan_along_axes
        return run(source, effects, effects.carrying(step), operands[:count], operands[count:])


def _scan_along_axes(
    source: SourceNode, effects: Effects, step: ScanStep, initial: Values, given: Values
) -> Values:
    sequences = [
        _in_direction(sequence.moveaxis(axis, 0), reverse)
        for sequence, axis, reverse in _with_axes(source, "input", given)
    ]
    last, stacks = scan(step, effects.joined(initial), sequences)
    placed = (
        _in_direction(s, reverse).moveaxis(0, axis)
        for s, axis, reverse in _with_axes(source, "output", stacks)
    )
    return [*effects.parted(last), *placed]


def _with_axes(source: SourceNode, side: str, values: Values) -> list[tuple[Value, int, int]]:
    """Each scanned input or output with its axis and its direction."""
    axes, directions = (
        source.attrs.get(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions")
    )
    if not len(axes) == len(directions) == len(values) or any(
        not -value.ndim <= axis < value.ndim for value, axis in zip(values, axes, strict=True)
    ):
        raise ModelError(f"the axes and directions of this Scan do not fit its scanned {side}s")
    return list(zip(values, axes, directions, strict=True))


def _in_direction(sequence: Value, reverse: int) -> Value:
    return flipped(sequence, 0) if reverse else sequence


def _batched_scan(
    source: SourceNode, effects: Effects, step: ScanStep, initial: Values, sequences: Values
) -> Values:
    """In opset 8, every operand has a batch axis first, and each row may have a length of its own."""
    directions, lengths = source.attrs.get("directions", [0] * len(sequences)), source.optional(0)

    def row(_: Values, slices: Values) -> tuple[Values, Values]:
        start = effects.joined(slices[: len(initial)])
        own = slices[len(initial) : len(initial) + len(sequences)]
        if lengths is None:
            last, stacks = scan(
                step, start, [_in_direction(s, d) for s, d in zip(own, directions, strict=True)]
            )
        else:
            last, stacks = _scan_up_to(slices[-1], step, start, own, directions)
        return [], [*effects.parted(last), *stacks]

    by_row = [*initial, *sequences, *([] if lengths is None else [lengths])]
    last, stacks = scan(effects.carrying(row), effects.joined([]), by_row)
    return [*effects.parted(last), *stacks]


def _scan_up_to(
    length: Value, step: ScanStep, initial: Values, sequences: Values, directions: Sequence[int]
) -> tuple[Values, Values]:
    times = constant(np.arange(length_of(sequences)))
    # The padding is never read: the trips past the end see a real slice again, and their results are dropped.
    orders = op.Max(op.Min(times, length - 1), 0), op.Max(length - 1 - times, 0)

    def guarded(carried: Values, slices: Values) -> tuple[Values, Values]:
        (following, stacked), is_real = step(carried, slices[:-1]), slices[-1]
        kept = [op.Where(is_real, new, old) for new, old in zip(following, carried, strict=True)]
        return kept, [op.Where(is_real, value, 0) for value in stacked]

    ordered = [
        sequence.take(orders[reverse]) for sequence, reverse in zip(sequences, directions, strict=True)
    ]
    return scan(guarded, initial, [*ordered, times < length])
