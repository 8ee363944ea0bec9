"""NumPy-style indexing, masking and scattering, and the checks that indices lie in range."""

from typing import Any

import numpy as np

from onward.errors import DataError, ShapeError
from onward.frontend.tensor.base import TensorBase, as_value, axis_of, broadcast_shape, integers
from onward.frontend.tensor.promotion import as_type
from onward.frontend.trace import NeedsDataError, current_trace
from onward.ir import Array, Value, array_of, constant, op
from onward.ir.types import BOOL, INT64

# Beyond the end of any axis, so that an open slice does not mention the batch size.
_FAR = 2**31 - 1


def get_item(tensor: TensorBase, index: Any) -> Value:
    x, axis = tensor.value, 0
    picks: dict[int, Value] = {}
    for entry in _entries(tensor, index):
        if entry is None:
            x = x.unsqueeze(axis)
        elif isinstance(entry, slice):
            x = _sliced(x, axis, entry)
        elif entry.ndim:
            picks[axis] = checked(tensor, entry, x.shape[axis])
        else:
            x = x.take(checked(tensor, entry, x.shape[axis]), axis)
            continue
        axis += 1
    return _picked(x, picks) if picks else x


def scatter(tensor: TensorBase, dim: int, index: Any, src: Any, reduction: str) -> Value:
    indices, updates = aligned(tensor, dim, index), as_type(src, tensor.dtype)
    if not updates.ndim:
        updates = updates.expand(indices.shape)
    if updates.ndim != indices.ndim or any(map(int.__lt__, updates.shape, indices.shape)):
        raise ShapeError(f"The source is {updates.type}, which does not cover the index {indices.type}.")
    if updates.shape != indices.shape:
        updates = op.Slice(updates, [0] * indices.ndim, indices.shape)
    return op.ScatterElements(tensor.value, indices, updates, axis=axis_of(tensor, dim), reduction=reduction)


def aligned(tensor: TensorBase, dim: int, index: Any) -> Value:
    """Checks the indices of a gather or a scatter, which have an axis for each of the tensor's."""
    indices, axis = as_value(index), axis_of(tensor, dim)
    if indices.ndim != tensor.ndim or any(
        indices.shape[other] > size for other, size in enumerate(tensor.shape) if other != axis
    ):
        raise ShapeError(f"The index is {indices.type}, which does not fit {tensor!r} outside dim {dim}.")
    return checked(tensor, indices, tensor.shape[axis])


def checked(tensor: TensorBase, indices: Value, size: int) -> Value:
    indices = as_indices(indices, "Indices")
    problem = f"The index {{}} is outside an axis of length {size} in {tensor!r}."
    require_below(indices, size, problem, least=-size)
    return indices


def _entries(tensor: TensorBase, index: Any) -> list[Value | slice | None]:
    """The index without its ellipsis, and with a mask as the positions at which it is true."""
    given = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    unnamed = tensor.ndim - sum(map(_axes_taken, given))
    if unnamed < 0 or sum(entry is ... for entry in given) > 1:
        raise ShapeError(f"There are too many indices for {tensor!r}.")
    entries: list[Value | slice | None] = []
    for entry in given:
        if entry is ...:
            entries += [slice(None)] * unnamed
        elif isinstance(entry, Value) and entry.dtype == BOOL:
            axis = sum(map(_axes_taken, entries))
            if not entry.ndim or entry.shape != tensor.shape[axis : axis + entry.ndim]:
                raise ShapeError(f"The mask {entry.type} does not fit {tensor!r} from dim {axis} on.")
            entries += [constant(positions, INT64) for positions in _read_mask(entry).nonzero()]
        else:
            entries.append(entry)
    return entries


def _entry(given: Any) -> Any:
    if given is None or given is ... or isinstance(given, slice):
        return given
    return constant(given, INT64) if isinstance(given, list) and not given else as_value(given)


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Value) and entry.dtype == BOOL:
        return entry.ndim
    return int(entry is not None and entry is not ...)


def _read_mask(mask: Value) -> Array:
    try:
        return TensorBase(mask).numpy()
    except NeedsDataError:
        raise NeedsDataError(
            "Indexing with a mask gives a shape that depends on the data, but a graph's shapes are fixed. "
            "Use `masked_fill` or `onward.where`, or run op by op with --no-graph (`graph=False`)."
        ) from None


def _sliced(x: Value, axis: int, part: slice) -> Value:
    if part == slice(None):
        return x
    step = _bound(part.step, 1)
    if step == 0:
        raise ShapeError("The step of a slice cannot be 0.")
    start, stop = _bound(part.start, 0 if step > 0 else -1), _bound(part.stop, _FAR if step > 0 else -_FAR)
    # Going backward from before the first element, ONNX starts at the first one, and Python takes nothing.
    return x.slice(axis, 0, 0) if step < 0 and start < -x.shape[axis] else x.slice(axis, start, stop, step)


def _bound(given: Any, default: int) -> int:
    if isinstance(given, TensorBase):
        given = given.item()
    return default if given is None else integers([given])[0]


def _picked(x: Value, picks: dict[int, Value]) -> Value:
    """Advanced indexing. As in NumPy, the new axes replace adjacent indexed ones, or else come first."""
    first, *_ = axes = list(picks)
    if len(axes) == 1:
        return x.take(picks[first], first)
    shape = broadcast_shape(*(indices.shape for indices in picks.values()))
    coordinates = op.Concat(*(indices.expand(shape).unsqueeze(-1) for indices in picks.values()), axis=-1)
    y = op.GatherND(x.transpose([*axes, *(axis for axis in range(x.ndim) if axis not in picks)]), coordinates)
    if axes[-1] - first >= len(axes):
        return y
    picked, before = range(len(shape)), range(len(shape), len(shape) + first)
    return y.transpose([*before, *picked, *range(before.stop, y.ndim)])


def select(condition: Any, a: Value, b: Value) -> Value:
    chosen = as_value(condition)
    if chosen.dtype != BOOL:
        raise ShapeError(f"A condition holds booleans, not {chosen.type}. Compare it, or use `.bool()`.")
    # ONNX Runtime has no Where for booleans.
    return (chosen & a) | (~chosen & b) if a.dtype == BOOL else op.Where(chosen, a, b)


def require_below(ids: Value, count: int, problem: str, *, least: int = 0, exempt: int | None = None) -> None:
    """Checks known ids at once, and fed ones with every batch. `problem` has a `{}` for the wrong one."""

    def check(batch: Array) -> None:
        # Negative numbers are huge as unsigned ones, so one pass settles the usual case.
        unsigned = batch.astype(INT64, copy=False).view(np.uint64)
        if unsigned.size and unsigned.item(unsigned.argmax()) >= count:
            given = unsigned.view(INT64)
            wrong = given[((given >= count) | (given < least)) & (given != exempt)]
            if wrong.size:
                raise (ShapeError if ids.static else DataError)(problem.format(wrong[0]))

    if ids.static:
        check(array_of(ids))
    else:
        current_trace().check(ids, check)


def as_indices(ids: Value, what: str) -> Value:
    if ids.dtype.kind not in "iu":
        raise ShapeError(f"{what} must be integers, not {ids.type}.")
    return ids.astype(INT64)
