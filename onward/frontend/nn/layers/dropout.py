"""Dropout. A mask depends only on the seed, the update, the row of the global batch and the layer."""

from onward.errors import OnwardError, ShapeError
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.frontend.trace import current_trace
from onward.ir import Shape
from onward.ir.ops.random_mask import keep_mask


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, batch_axis: int | None = None) -> Tensor:
    """In a training step, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    Without `batch_axis`, the axis that fits the number of rows is taken for it.
    """
    if batch_axis is not None and not -x.ndim <= batch_axis < x.ndim:
        raise ShapeError(f"The input is {x.value.type}, so it has no batch axis {batch_axis}.")
    return _drop(x, _probability(p), x.shape, batch_axis) if training else x


def _drop(x: Tensor, p: float, mask_shape: Shape, batch_axis: int | None) -> Tensor:
    trace = current_trace()
    if not trace.training or p == 0 or 0 in x.shape:
        return x
    if not x.value.is_float:
        raise ShapeError(f"Dropout takes floats, not {x.value.type}.")
    if p == 1:
        return Tensor(x.value * 0)
    keep = keep_mask(trace.random_key(), mask_shape, p, batch_axis)
    return Tensor(x.value * (keep.astype(x.dtype) * (1 / (1 - p))))


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise OnwardError(f"A dropout probability lies between 0 and 1, and {p} does not.")
    return p


class Dropout(Module):
    """`inplace` is accepted as in PyTorch, and changes nothing."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = _probability(p)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """Drops whole channels of [batch, channels, *spatial]."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ShapeError(f"The input is {x.value.type}, but must be [batch, channels, height, width].")
        channels = (*x.shape[:2], *(1,) * (x.ndim - 2))
        return _drop(x, _probability(self.p), channels, 0) if self.training else x
