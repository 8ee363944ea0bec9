"""Checks that the rows of a batch are independent, before a file is run at another batch size."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir

from onward.backends import BackendChoice
from onward.errors import OnwardError, ShapeError
from onward.frontend.imported.analysis.randomness import DRAWS
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import downstream, label_of
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.rebatch import Rebatcher
from onward.frontend.imported.replay import Replay
from onward.frontend.jit.compiled import Compiled
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Array, TensorType, Value
from onward.ir.types import FLOATS
from onward.runtime import CPU, count_threads

Types = Mapping[onnx_ir.Value, TensorType]
# Far above the rounding error of another summation order, and far below any real mixing of rows.
_TOLERANCE = 1e-3


class _Traced(NamedTuple):
    trace: Trace
    values: Mapping[onnx_ir.Value, Value]


def rebatcher_for(file: Analysis, types: Types, fixed: int, rows: int, *, check: bool) -> Rebatcher:
    axes = {value: _batch_axis(value, type_, fixed, rows) for value, type_ in types.items()}
    reference = _trace(file, _resized(types, axes, fixed), None)
    if check:
        try:
            _check(file, reference, _resized(types, axes, fixed + 2), axes, fixed)
        except OnwardError as reason:
            raise ShapeError(
                f"The file fixes the batch size at {fixed}, and cannot be run at {rows}: {reason}. Use "
                f"batches of {fixed} with `accumulate`, or export the model with a dynamic batch axis."
            ) from None
    return Rebatcher(reference.values, fixed, rows)


def _batch_axis(value: onnx_ir.Value, type_: TensorType, fixed: int, rows: int) -> int | None:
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


def _trace(file: Analysis, types: Types, rebatch: Rebatcher | None) -> _Traced:
    with Trace().active() as trace:
        feeds = {value: trace.feed(str(value.name), type_) for value, type_ in types.items()}
        replay = Replay(file, feeds, rebatch=rebatch)
        replay.run()
    return _Traced(trace, replay.values)


def _check(
    file: Analysis, reference: _Traced, types: Types, axes: Mapping[onnx_ir.Value, int | None], fixed: int
) -> None:
    """Compares every tensor, since weights of zero or a saturated output could hide the mixing."""
    rebatcher = Rebatcher(reference.values, fixed, fixed + 2)
    batched = _trace(file, types, rebatcher)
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


def _compile(traced: _Traced, watched: list[onnx_ir.Value]) -> Compiled:
    trace = traced.trace
    outputs = {str(i): Tensor(traced.values[value]) for i, value in enumerate(watched)}
    with trace.active():
        return Compiled(trace, outputs, {}, BackendChoice("portable", CPU, count_threads(None)))


def _sample(type_: TensorType, random: np.random.Generator) -> Array:
    """Zeros and ones are valid as ids, as masks and as lengths."""
    numbers = random.uniform(0.1, 2, type_.shape)
    return np.asarray(numbers if type_.dtype in FLOATS else numbers > 0.7).astype(type_.dtype)


def _close(found: Array, expected: Array) -> bool:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest + 1e-6, equal_nan=True))
