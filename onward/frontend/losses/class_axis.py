"""Which axis of a model's scores holds the classes: axis 1, as in PyTorch, or the last, as in a tagger."""

from collections.abc import Callable, Container, Sequence

from onward.frontend.losses.base import reached_by_inputs
from onward.frontend.losses.logits import last_activation, stride_of
from onward.frontend.tensor import Tensor
from onward.frontend.trace import current_trace
from onward.ir import Node, Value
from onward.ir.schema import RESHAPES


class Scores(Tensor):
    """An output of a file. Its axis names, or else a final softmax, may say where the classes are."""

    def __init__(self, value: Value, named_axis: int | None) -> None:
        super().__init__(value)
        softmax = last_activation(value, "Softmax", "LogSoftmax")
        normalised = (axis for axis in possible_axes(value) if softmax and softmax.normalises(axis))
        self.class_axis = named_axis or next(normalised, None)


def possible_axes(y: Value) -> list[int]:
    return [axis for axis in sorted({1, y.ndim - 1}) if 0 < axis < y.ndim and y.shape[axis] > 1]


def likeliest_axis(scores: Tensor, axes: Sequence[int], classes: int | None = None) -> int:
    """The first clue that points to exactly one of `axes` decides. Without one, it is the first of them."""
    if len(axes) == 1:
        return axes[0]
    y = scores.value
    data = reached_by_inputs([y])
    clues: list[Callable[[int], bool]] = [
        lambda axis: isinstance(scores, Scores) and scores.class_axis == axis,
        lambda axis: y.shape[axis] == classes,
        lambda axis: _holds_features(y, axis, data),
        lambda axis: _others_fit_an_input(y, axis, data),
    ]
    fitting = (list(filter(clue, axes)) for clue in clues)
    return next((found[0] for found in fitting if len(found) == 1), axes[0])


def label_axis(scores: Tensor) -> int | None:
    """The axis of several labels that may hold at once. None if a sample, pixel or token has just one."""
    y, axes = scores.value, possible_axes(scores.value)
    if not axes or 1 in (y.shape[1], y.shape[-1]):
        return None
    data = reached_by_inputs([y])
    inputs = (feed.shape for feed in current_trace().feeds.values() if feed in data)
    has_positions = any(y.shape in (shape, shape[:1] + shape[2:], shape[:-1]) for shape in inputs)
    if has_positions and not any(_holds_features(y, axis, data) for axis in axes):
        return None
    return likeliest_axis(scores, axes)


def _others_fit_an_input(y: Value, axis: int, data: Container[Value]) -> bool:
    """Whether an input has the output's positions, with or without an axis of features in this place."""
    positions = y.shape[:axis] + y.shape[axis + 1 :]
    inputs = (feed.shape for feed in current_trace().feeds.values() if feed in data)
    return any(positions in (shape, shape[:axis] + shape[axis + 1 :]) for shape in inputs)


def _holds_features(y: Value, axis: int, data: Container[Value]) -> bool:
    """Whether a layer's weights made this axis. It is followed back by its stride, which a reshape keeps."""
    stride = stride_of(y, axis)
    while (node := y.node) is not None and y.size:
        x = max((each for each in node.operands if each in data), key=lambda each: each.size, default=None)
        if x is None:
            return False
        if node.op not in RESHAPES:
            axis = next((each for each in range(y.ndim) if stride_of(y, each) <= stride), 0)
            if _is_made_by_weights(node, y, axis, data):
                return True
            if (before := _axis_before(node, x, y, axis)) is None:
                return False
            stride = stride // stride_of(y, axis) * stride_of(x, before)
        y = x
    return False


def _is_made_by_weights(node: Node, y: Value, axis: int, data: Container[Value]) -> bool:
    stored = [position for position, operand in enumerate(node.operands) if operand not in data]
    match node.op.rpartition(".")[2]:
        case "Conv" | "ConvTranspose":
            return axis == 1
        case "Gemm" | "MatMul" | "FusedMatMul":
            return (1 in stored and axis == y.ndim - 1) or (0 in stored and axis == y.ndim - 2)
        case "Gather":
            return 0 in stored and node.attrs["axis"] == 0 and axis >= node.operands[1].ndim
        case "GRU" | "LSTM" | "RNN":
            return axis == y.ndim - 1
        case "Einsum":
            operands, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
            letter = result.replace("...", "." * (y.ndim + 3 - len(result)))[axis] if arrow else "."
            holders = {position for position, term in enumerate(operands.split(",")) if letter in term}
            return letter != "." and holders.issubset(stored)
    return False


def _axis_before(node: Node, x: Value, y: Value, axis: int) -> int | None:
    """The axis of the operand `x` that becomes `axis`, if that is known."""
    if node.op == "Transpose":
        return int((node.attrs.get("perm") or range(x.ndim)[::-1])[axis])
    keeps_axes = x.ndim == y.ndim > 0 and node.op != "Einsum" and "captured" not in node.attrs
    return axis if keeps_axes else None
