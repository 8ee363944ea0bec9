"""Runs a file that fixes its batch size at another one.

A replay at the file's own size gives every tensor's shape. A second replay then differs from it along one
axis at most, the batch's, and the few ops that hard-code a size are given the new one. First, a trial on
random inputs checks that the rows of a batch are independent.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir

from onward.backends import BackendChoice
from onward.errors import OnwardError, ShapeError
from onward.frontend.imported.analysis.randomness import DRAWS
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import downstream, label_of
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.replay import Replay, Types, on_placeholders
from onward.frontend.jit.compiled import Compiled
from onward.frontend.tensor import Tensor
from onward.ir import Array, Shape, TensorType, Value, array_of, constant, ints_of, op
from onward.ir.reading import SourceNode
from onward.ir.schema import ELEMENTWISE
from onward.ir.types import FLOATS, INT64
from onward.runtime import CPU, count_threads

# Far above the rounding error of another summation order, and far below any real mixing of rows.
_TOLERANCE = 1e-3


class BatchAxis(NamedTuple):
    """Where the batch is in a tensor. The axis may be [outer, batch, the rest], flattened into one."""

    axis: int
    outer: int


class Rebatcher:
    def __init__(self, reference: Mapping[onnx_ir.Value, Value], fixed: int, rows: int) -> None:
        self._reference, self._fixed, self._rows = reference, fixed, rows
        # For each node: the reference size and the outer factor of the batch's axis in its results.
        self._output_axes: dict[onnx_ir.Node | None, tuple[int, int]] = {}

    def __call__(self, source: SourceNode) -> Value | None:
        places = [
            self.batch_axis(value, new) if value is not None and new is not None else None
            for value, new in zip(source.node.inputs, source.inputs, strict=True)
        ]
        position, place = next(((i, place) for i, place in enumerate(places) if place), (0, None))
        if source.node.outputs[0] not in self._reference:
            return None
        if place is None:
            return self._expand_constant(source) if source.op == "Expand" else None
        before = self._old(source, position).shape
        self._output_axes[source.node] = before[place.axis], place.outer
        if position == 0 and self._hard_codes_shape(source, place):
            return self._reshape(source, before, place)
        if source.op == "Gather" and position == 0 and len(before) == place.outer == 1:
            self._extend_strides(source, before[0] // self._fixed)
        elif source.op in ("Expand", "Resize") and position == 0:
            self._rescale_sizes(source, len(before) - place.axis)
        elif source.op in ("GRU", "LSTM", "RNN"):
            state_axis = 1 - source.attrs.get("layout", 0)
            for i, axis in ((4, 0), (5, state_axis), (6, state_axis)):
                state = source.optional(i)
                if state is not None and not places[i] and state.shape[axis] == self._fixed:
                    source.inputs[i] = self._repeated(state, BatchAxis(axis, 1))
        elif source.op in ELEMENTWISE or source.op in ("Attention", "Concat", "MatMul"):
            self._repeat_constants(source, places, before, place)
        return None

    def batch_axis(self, value: onnx_ir.Value, new: Value) -> BatchAxis | None:
        """The batch axis of a tensor, or None if its shape is the same at both batch sizes."""
        old = self._reference.get(value)
        if old is None or old.shape == new.shape:
            return None
        changed = [axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
        axis = changed[0] if len(changed) == 1 and old.ndim == new.ndim else None
        if axis is None or old.shape[axis] * self._rows != new.shape[axis] * self._fixed:
            raise ShapeError(f"{value.name!r} would go from {list(old.shape)} to {list(new.shape)}")
        size, outer = self._output_axes.get(value.producer(), (0, 1))
        return BatchAxis(axis, outer if size == old.shape[axis] else 1)

    def rows_of(self, array: Array, place: BatchAxis, start: int) -> Array:
        """As many rows as the file fixes, from `start` on."""
        split = array.reshape(*array.shape[: place.axis], place.outer, self._rows, -1)
        return split[..., start : start + self._fixed, :]

    def _old(self, source: SourceNode, position: int) -> Value:
        value = source.node.inputs[position]
        assert value is not None
        return self._reference[value]

    def _is_literal(self, source: SourceNode, position: int) -> bool:
        """False for sizes that the file computes from the shape of its input."""
        old, new = self._old(source, position), source.operand(position)
        return new.static and np.array_equal(array_of(old), array_of(new))

    def _hard_codes_shape(self, source: SourceNode, place: BatchAxis) -> bool:
        if source.op == "Squeeze":
            given = source.optional(1)
            axes = source.attrs.get("axes") if given is None else ints_of(given)
            return not axes or place.axis in [axis % source.operand(0).ndim for axis in axes]
        return source.op == "Reshape" and self._is_literal(source, 1)

    def _reshape(self, source: SourceNode, before: Shape, place: BatchAxis) -> Value:
        target = list(self._reference[source.node.outputs[0]].shape) or [1]
        asked = ints_of(source.operand(1)) if source.op == "Reshape" else ()
        ahead = math.prod(before[: place.axis]) * place.outer
        fitting = [
            axis
            for axis in range(len(target))
            if ahead % max(math.prod(target[:axis]), 1) == 0
            and math.prod(target[: axis + 1]) % (ahead * self._fixed) == 0
        ]
        if not fitting:
            raise ShapeError(f"reshaping {list(before)} to {target} splits the batch")
        # A batch of one fits several axes. Prefer one of size 1, and avoid the last, which holds features.
        axis = max(fitting, key=lambda a: _preference(target, asked, a))
        self._output_axes[source.node] = target[axis], ahead // math.prod(target[:axis])
        target[axis] = target[axis] // self._fixed * self._rows
        return source.operand(0).reshape(target)

    def _extend_strides(self, source: SourceNode, row_size: int) -> None:
        """`as_strided` is exported as indices into the flattened batch, which take alike from each row."""
        given = source.operand(1)
        if given.ndim > 1 and given.shape[0] == self._fixed and self._is_literal(source, 1):
            indices = array_of(given)
            starts = np.arange(max(self._rows, self._fixed)).reshape(-1, *[1] * (given.ndim - 1)) * row_size
            if np.array_equal(indices, indices[0] % row_size + starts[: self._fixed]):
                source.inputs[1] = constant(indices[0] + starts[: self._rows], given.dtype)

    def _rescale_sizes(self, source: SourceNode, from_end: int) -> None:
        position = 1 if source.op == "Expand" else 3
        given = source.optional(position)
        if given is None or "axes" in source.attrs or not self._is_literal(source, position):
            return
        sizes = list(ints_of(given))
        if len(sizes) >= from_end and sizes[-from_end] == self._old(source, 0).shape[-from_end]:
            sizes[-from_end] = source.operand(0).shape[-from_end]
            source.inputs[position] = constant(sizes, INT64)

    def _expand_constant(self, source: SourceNode) -> Value | None:
        """An initial state that was written out for the example batch, and is expanded to the input's."""
        x, sizes = source.operand(0), source.operand(1)
        if not sizes.static:
            return None
        pairs = list(zip(ints_of(self._old(source, 1)), ints_of(sizes), strict=False))
        for axis in range(-min(x.ndim, len(pairs)), 0):
            if x.shape[axis] == self._fixed and pairs[axis] == (self._fixed, self._rows):
                return op.Expand(self._repeated(x, BatchAxis(x.ndim + axis, 1)), sizes)
        return None

    def _repeat_constants(
        self, source: SourceNode, places: Sequence[BatchAxis | None], before: Shape, place: BatchAxis
    ) -> None:
        """A mask or a class token that the exporter wrote out for its example batch."""
        from_end, size = len(before) - place.axis, before[place.axis]
        if (size == 1 and source.op != "Concat") or (source.op == "MatMul" and from_end <= 2):
            return
        for i, x in enumerate(source.inputs):
            if x is not None and not places[i] and x.ndim >= from_end and x.shape[-from_end] == size:
                source.inputs[i] = self._repeated(x, BatchAxis(x.ndim - from_end, place.outer))

    def _repeated(self, value: Value, place: BatchAxis) -> Value:
        lead, rest = value.shape[: place.axis], value.shape[place.axis + 1 :]
        inner = value.shape[place.axis] // (place.outer * self._fixed)
        rows = value.reshape((*lead, place.outer, self._fixed, inner, *rest))
        # The mean of equal rows gives each the same gradient, so that a trained tensor's rows stay equal.
        trained = rows.is_float and not rows.static and self._fixed > 1
        one = rows.mean(place.axis + 1, keepdims=True) if trained else rows.slice(place.axis + 1, 0, 1)
        every = one.expand((*lead, place.outer, self._rows, inner, *rest))
        return every.reshape((*lead, place.outer * self._rows * inner, *rest))


def _preference(target: Sequence[int], asked: Sequence[int], axis: int) -> tuple[bool, bool, bool, int]:
    alone = target[axis] == 1
    left_open = axis < len(asked) and asked[axis] <= 0
    return alone, axis < len(target) - 1, left_open, -axis if alone else axis


def rebatcher_for(file: Analysis, types: Types, fixed: int, rows: int, *, check: bool) -> Rebatcher:
    axes = {value: _input_axis(value, type_, fixed, rows) for value, type_ in types.items()}
    reference = on_placeholders(file, _resized(types, axes, fixed))
    reference.run()
    if check:
        try:
            _check_independence(file, reference, _resized(types, axes, fixed + 2), axes, fixed)
        except OnwardError as reason:
            raise ShapeError(
                f"The file fixes the batch size at {fixed}, and cannot be run at {rows}: {reason}. Use "
                f"batches of {fixed} with `accumulate`, or export the model with a dynamic batch axis."
            ) from None
    return Rebatcher(reference.values, fixed, rows)


def _input_axis(value: onnx_ir.Value, type_: TensorType, fixed: int, rows: int) -> int | None:
    declared = port_of(value).shape or [None] * len(type_.shape)
    for axis, pair in enumerate(zip(declared, type_.shape, strict=False)):
        if pair == (fixed, rows):
            return axis
    return 0 if type_.shape[:1] == (rows,) and not isinstance(declared[0], int) else None


def _resized(types: Types, axes: Mapping[onnx_ir.Value, int | None], rows: int) -> Types:
    return {
        value: TensorType(dtype, tuple(rows if i == axes[value] else size for i, size in enumerate(shape)))
        for value, (dtype, shape) in types.items()
    }


def _check_independence(
    file: Analysis, reference: Replay, types: Types, axes: Mapping[onnx_ir.Value, int | None], fixed: int
) -> None:
    """Compares every tensor, since weights of zero or a saturated output could hide the mixing."""
    rebatcher = Rebatcher(reference.values, fixed, fixed + 2)
    batched = on_placeholders(file, types, rebatcher)
    batched.run()
    draws = (node.outputs[0] for node in file.nodes if node.op_type in DRAWS)
    deterministic = file.data - downstream(file.nodes, draws)
    watched = {v: n for n in file.graph for v in n.outputs if v in deterministic and v in batched.values}
    places = {value: rebatcher.batch_axis(value, batched.values[value]) for value in watched}
    floats = [value for value in watched if batched.values[value].is_float]
    random = np.random.default_rng(0)
    inputs = {value: _sample(type_, random) for value, type_ in types.items()}
    together = _compile(batched, floats)(list(inputs.values()))
    run_alone = _compile(reference, floats)
    for start in (0, 2):
        chosen = np.arange(start, start + fixed)
        alone = run_alone([x if axes[v] is None else x.take(chosen, axes[v]) for v, x in inputs.items()])
        for value, found, expected in zip(floats, together.values(), alone.values(), strict=True):
            part = rebatcher.rows_of(found, place, start) if (place := places[value]) else found
            if not _close(part.reshape(expected.shape), expected):
                node = watched[value]
                raise ShapeError(f"node {label_of(node)!r} ({node.op_type}) mixes the rows of a batch")


def _compile(traced: Replay, watched: list[onnx_ir.Value]) -> Compiled:
    trace = traced.trace
    with trace.active():
        outputs = {str(i): Tensor(traced.values[value]) for i, value in enumerate(watched)}
        return Compiled(trace, outputs, {}, BackendChoice("portable", CPU, count_threads(None)))


def _sample(type_: TensorType, random: np.random.Generator) -> Array:
    """Zeros and ones are valid as ids, as masks and as lengths."""
    numbers = random.uniform(0.1, 2, type_.shape)
    return np.asarray(numbers if type_.dtype in FLOATS else numbers > 0.7).astype(type_.dtype)


def _close(found: Array, expected: Array) -> bool:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest + 1e-6, equal_nan=True))
