"""What the built-in losses share."""

# ruff: noqa: SLF001 (this file calls the hooks of its own class)

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from onward.errors import DataError, OnwardError, ShapeError
from onward.frontend.jit.outputs import Unshaped, tensors_in
from onward.frontend.losses.several import paired
from onward.frontend.tensor import Tensor, as_value
from onward.frontend.trace import current_trace
from onward.ir import Shape, Value, ancestors, constant, op
from onward.ir.types import FLOAT32

# A sum, and the count to divide it by.
Tally = tuple[Value, Value]
# The true class of each row, negative where it is ignored, and the class that the model chose.
Decisions = tuple[Value, Value]


class Predictions(NamedTuple):
    """What metrics read. A row is a sample, a pixel or a token, and `scores` is [rows, columns].

    For the kind "classes" the scores are logits, and `target` is [rows], negative where it is ignored. For
    "labels", which are each a yes or a no, they are logits too, and `target` is like them, as for "values".
    """

    kind: str
    scores: Value
    target: Value


def _keeping_count(operator: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def method(mean: "Mean", other: Any) -> Tensor:
        result = operator(mean, other)
        if isinstance(other, Mean):
            return Mean(result.value, op.Max(mean.count, other.count))
        return Mean(result.value, mean.count) if isinstance(other, int | float) else result

    return method


class Mean(Tensor):
    """A mean that remembers its count, so that uneven batches add up exactly. A weighted sum keeps it."""

    def __init__(self, value: Value, count: Value) -> None:
        super().__init__(value)
        self.count = count.astype(FLOAT32)

    __add__, __radd__ = _keeping_count(Tensor.__add__), _keeping_count(Tensor.__radd__)
    __mul__, __rmul__ = _keeping_count(Tensor.__mul__), _keeping_count(Tensor.__rmul__)
    __sub__, __truediv__ = _keeping_count(Tensor.__sub__), _keeping_count(Tensor.__truediv__)


class Criterion:
    def __call__(self, output: Any, target: Any) -> Any:
        """The sum of the losses and their count, or such a pair by name for each of several targets."""
        if isinstance(target, Mapping | tuple) and tensors_in(target):
            return {name: self(*pair) for name, pair in paired(output, target).items()}
        if target is None:
            raise DataError(f"{type(self).__name__} needs a target. Give one, or pass a loss function.")
        total, count = self._tally(output, as_value(target))
        return Tensor(total), Tensor(count)

    def _tally(self, output: Any, target: Value) -> Tally:
        raise NotImplementedError

    def _correct(self, output: Any, target: Value) -> Tally | None:
        """The number of right decisions and of all decisions, for a loss that has a notion of them."""
        return None

    def _decisions(self, output: Any, target: Value) -> Decisions | None:
        """The true and the chosen classes, for a loss under which each row has one class."""
        return None

    def _predictions(self, output: Any, target: Value) -> list[Predictions]:
        return []


def correct_under(loss: Criterion, output: Any, target: Tensor) -> Tally | None:
    return loss._correct(output, target.value)


def decisions_under(loss: Criterion, output: Any, target: Tensor) -> Decisions | None:
    return loss._decisions(output, target.value)


def predictions_under(loss: Criterion, output: Any, target: Tensor) -> list[Predictions]:
    return loss._predictions(output, target.value)


def tally(terms: Value) -> Tally:
    return (terms if terms.is_float else terms.astype(FLOAT32)).sum(), constant(terms.size, FLOAT32)


def float_outputs(output: Any) -> list[Value]:
    return [tensor.value for tensor in float_tensors(output)]


def float_tensors(output: Any) -> list[Tensor]:
    """The float outputs that depend on the inputs, if any do. That skips constants such as a version."""
    found: list[Tensor] = []
    for tensor in tensors_in(output).values():
        # A loss takes the first, so one that comes later need not be computed.
        is_unread = isinstance(tensor, Unshaped) and (
            not tensor.holds_floats or any(each.value in reached_by_inputs([each.value]) for each in found)
        )
        if not is_unread and tensor.value.is_float:
            found.append(tensor)
    if not found:
        raise OnwardError("The model returns no floating-point tensor to take a loss from.")
    data = reached_by_inputs(tensor.value for tensor in found) if len(found) > 1 else set()
    return [tensor for tensor in found if tensor.value in data] or found


def reached_by_inputs(values: Iterable[Value]) -> set[Value]:
    """The feeds, and those of `values` and their ancestors whose elements depend on a feed."""
    reached = set(current_trace().feeds.values())
    for node in ancestors(values):
        read = node.operands[:1] if node.op == "CastLike" else node.operands
        if not reached.isdisjoint(read):
            reached.update(y for y in node.outputs if not y.static)
    return reached


def widened(x: Value) -> Value:
    """Casts 16-bit floats to float32, since their sums overflow."""
    return x if x.dtype.itemsize >= 4 else x.astype(FLOAT32)


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def like_output(target: Value, y: Value, advice: str = "") -> Value:
    """The target in the shape and dtype of `y`. It never broadcasts, which would compare wrong pairs."""
    flattened = 2 in (y.ndim, target.ndim) and y.shape[:1] == target.shape[:1] and y.size == target.size
    if not flattened and without_ones(target.shape) != without_ones(y.shape):
        raise ShapeError(f"The target is {target.type}, but the model's output is {y.type}.{advice}")
    return target.astype(y.dtype).reshape(y.shape)
