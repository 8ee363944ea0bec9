"""Pooling, over fixed windows and over windows that adapt to the input."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from onward.errors import OnwardError
from onward.frontend.nn.arguments import Sizes, per_axis, require_maps
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import Array, Shape, op


class _Pool(Module):
    _rank: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", kernel_size if stride is None else stride, self._rank)
        self.padding = per_axis("padding", padding, self._rank, least=0)
        self.ceil_mode = ceil_mode
        if any(2 * width > size for width, size in zip(self.padding, self.kernel_size, strict=True)):
            raise OnwardError(f"padding={padding} must be at most half of kernel_size={kernel_size}.")

    def _apply(self, kind: str, x: Tensor, **attrs: Shape | bool) -> Tensor:
        require_maps(x, self._rank)
        attrs |= {"kernel_shape": self.kernel_size, "strides": self.stride, "pads": self.padding * 2}
        return Tensor(op[kind](x.value, ceil_mode=self.ceil_mode, **attrs))


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = per_axis("dilation", dilation, self._rank)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply("MaxPool", x, dilations=self.dilation)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return self._apply("AveragePool", x, count_include_pad=self.count_include_pad)


class _AdaptivePool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        """An axis whose size is None keeps its length."""
        self.output_size = output_size
        self._sizes((1,) * self._rank)

    def _sizes(self, lengths: Shape) -> Shape:
        wanted = self.output_size
        if isinstance(wanted, Sequence) and len(wanted) == self._rank:
            wanted = [length if size is None else size for size, length in zip(wanted, lengths, strict=True)]
        return per_axis("output_size", wanted, self._rank)  # type: ignore[arg-type]

    def _windows(self, x: Tensor) -> list[tuple[Array, Array]]:
        """For each spatial axis, where the windows start and stop."""
        require_maps(x, self._rank)
        axes = zip(x.shape[2:], self._sizes(x.shape[2:]), strict=True)
        return [(np.arange(size) * n // size, -(np.arange(1, size + 1) * -n // size)) for n, size in axes]


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, x: Tensor) -> Tensor:
        windows, y = self._windows(x), x.value
        if all(len(starts) == 1 for starts, _ in windows):
            return Tensor(y.mean(range(2, y.ndim), keepdims=True))
        for axis, (starts, stops) in enumerate(windows, 2):
            if len(starts) != y.shape[axis]:
                positions = np.arange(y.shape[axis])[:, None]
                shares = ((positions >= starts) & (positions < stops)) / (stops - starts)
                y = (y.moveaxis(axis, -1) @ shares).moveaxis(-1, axis)
        return Tensor(y)


class _AdaptiveMaxPool(_AdaptivePool):
    def forward(self, x: Tensor) -> Tensor:
        """Lays uneven windows out side by side, each filled up with its last element, and pools those."""
        y, kernel = x.value, []
        for axis, (starts, stops) in enumerate(self._windows(x), 2):
            kernel.append(int((stops - starts).max()))
            if y.shape[axis] % len(starts):
                y = y.take(
                    np.minimum(starts[:, None] + np.arange(kernel[-1]), stops[:, None] - 1).ravel(), axis
                )
        return Tensor(op.MaxPool(y, kernel_shape=kernel, strides=kernel))


class MaxPool1d(_MaxPool):
    _rank = 1


class MaxPool2d(_MaxPool):
    _rank = 2


class MaxPool3d(_MaxPool):
    _rank = 3


class AvgPool1d(_AvgPool):
    _rank = 1


class AvgPool2d(_AvgPool):
    _rank = 2


class AvgPool3d(_AvgPool):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _rank = 3
