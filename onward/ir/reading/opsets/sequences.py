"""Sequences and optionals. Their lengths are known while a graph is read, so they leave no node behind."""

from collections.abc import Sequence

import numpy as np

from onward.errors import ModelError
from onward.ir.builder import emit, op
from onward.ir.constants import ints_of
from onward.ir.control import source_of, stack
from onward.ir.inference import DynamicShapeError
from onward.ir.reading.opsets.control import read_subgraph
from onward.ir.reading.reader import Bundle, SourceNode, importer
from onward.ir.types import INT64
from onward.ir.value import Value, constant


def _items(source: SourceNode) -> list[Value]:
    if not isinstance(sequence := source.operand(0), Bundle):
        raise DynamicShapeError(f"the length of the sequence that {source.op} takes is not known")
    return list(sequence.items)


def _position(source: SourceNode, operand: int, valid: range, default: int = -1) -> int:
    given = source.optional(operand)
    position = default if given is None else ints_of(given)[0]
    if position not in valid:
        raise ModelError(f"{source.op} has no position {position} in a sequence of {-valid.start}")
    return position


@importer("SequenceConstruct", "SequenceEmpty")
def _construct(source: SourceNode) -> Value:
    return Bundle(source.required(len(source.inputs)))


@importer("SequenceLength")
def _length(source: SourceNode) -> Value:
    return constant(len(_items(source)), INT64)


@importer("SequenceAt")
def _at(source: SourceNode) -> Value:
    items, position = _items(source), source.operand(1)
    if not position.static and len({item.type for item in items}) == 1:
        return stack(items).take(position.reshape([]))
    return items[_position(source, 1, range(-len(items), len(items)))]


@importer("SequenceInsert")
def _insert(source: SourceNode) -> Value:
    items = _items(source)
    items.insert(_position(source, 2, range(-len(items), len(items) + 1), len(items)), source.operand(1))
    return Bundle(items)


@importer("SequenceErase")
def _erase(source: SourceNode) -> Value:
    items = _items(source)
    del items[_position(source, 1, range(-len(items), len(items)))]
    return Bundle(items)


@importer("SplitToSequence")
def _split(source: SourceNode, x: Value, split: Value | None = None) -> Value:
    axis = source.attrs["axis"]
    sizes = (1,) if split is None else ints_of(split)
    if split is None or not split.ndim:
        if sizes[0] < 1:
            raise ModelError(f"SplitToSequence cannot make parts of size {sizes[0]}")
        sizes = tuple(np.diff([*range(0, x.shape[axis], sizes[0]), x.shape[axis]]).tolist())
    parts = emit("Split", [x, sizes], {"axis": axis}, outputs=len(sizes)) if sizes else ()
    # PyTorch's `unbind` counts on ORT, which also drops the axis when the split is the number 1.
    unbinds = not source.attrs["keepdims"] and (split is None or (not split.ndim and ints_of(split) == (1,)))
    return Bundle([part.squeeze(axis) for part in parts] if unbinds else parts)


@importer("ConcatFromSequence")
def _concat(source: SourceNode) -> Value:
    items, axis = _items(source), source.attrs["axis"]
    if not source.attrs["new_axis"] and (whole := source_of(items)) is not None:  # as a Loop stacked them
        shape = list(items[0].shape)
        shape[axis] *= len(items)
        return whole.moveaxis(0, axis % len(shape)).reshape(shape)
    return stack(items).moveaxis(0, axis) if source.attrs["new_axis"] else op.Concat(*items, axis=axis)


@importer("SequenceMap")
def _map(source: SourceNode) -> Sequence[Value]:
    operands, count = source.required(len(source.inputs)), len(_items(source))
    if any(isinstance(x, Bundle) and len(x.items) != count for x in operands):
        raise ModelError("the sequences of a SequenceMap differ in length")
    calls = ([x.items[i] if isinstance(x, Bundle) else x for x in operands] for i in range(count))
    results = [read_subgraph(source.reader, source.attrs["body"], arguments) for arguments in calls]
    return [Bundle([result[i] for result in results]) for i in range(source.outputs)]


class _Nothing(Bundle):
    """An optional without an element. One that has an element is that element."""


@importer("Optional")
def _optional(source: SourceNode, x: Value | None = None) -> Value:
    return _Nothing([]) if x is None else x


@importer("OptionalHasElement")
def _has_element(source: SourceNode, x: Value | None = None) -> Value:
    return constant(not isinstance(x, _Nothing | None))


@importer("OptionalGetElement")
def _get_element(source: SourceNode, x: Value) -> Value:
    if isinstance(x, _Nothing):
        raise ModelError("OptionalGetElement reads an optional that is empty")
    return x


@importer("Identity")
def _identity(source: SourceNode, x: Value) -> Value | None:
    return x if isinstance(x, Bundle) else None
