"""Convolutions: plain, transposed and separable."""

import math
from typing import ClassVar

from onward.errors import OnwardError
from onward.frontend.nn import init
from onward.frontend.nn.arguments import Sizes, one_of, per_axis, require_maps, whole
from onward.frontend.nn.layers.resampling import pad
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import Shape, op


class _ConvBase(Module):
    """What plain and transposed convolutions share."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        self.in_channels = whole("in_channels", in_channels)
        self.out_channels = whole("out_channels", out_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.groups = whole("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise OnwardError(f"groups={groups} must divide both {in_channels} and {out_channels} channels.")

    def _make_weights(self, leading: int, grouped: int, bias: bool) -> None:
        shape = (leading, grouped // self.groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = init.uniform(shape, fan_in)
        self.bias = init.uniform((self.out_channels,), fan_in) if bias else None

    def _apply(self, kind: str, x: Tensor, **attrs: Shape) -> Tensor:
        bias = None if self.bias is None else self.bias.value
        attrs |= {"kernel_shape": self.kernel_size, "strides": self.stride, "dilations": self.dilation}
        return Tensor(op[kind](x.value, self.weight.value, bias, group=self.groups, **attrs))


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if isinstance(padding, str):
            self.padding: Shape | str = one_of("padding", padding, ("same", "valid"))
        else:
            self.padding = per_axis("padding", padding, self._rank, least=0)
        if padding == "same" and max(self.stride) > 1:
            raise OnwardError('padding="same" needs a stride of 1. Give the padding as numbers.')
        self.padding_mode = one_of(
            "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular")
        )
        self._make_weights(out_channels, in_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        require_maps(x, self._rank, self.in_channels)
        before, after = self._widths()
        if self.padding_mode == "zeros":
            return self._apply("Conv", x, pads=before + after)
        widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
        return self._apply("Conv", pad(x, widths, self.padding_mode))

    def _widths(self) -> tuple[Shape, Shape]:
        if not isinstance(self.padding, str):
            return self.padding, self.padding
        reaches = zip(self.kernel_size, self.dilation, strict=True)
        totals = [(size - 1) * step if self.padding == "same" else 0 for size, step in reaches]
        return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = per_axis("padding", padding, self._rank, least=0)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, least=0)
        if any(
            p >= max(s, d) for p, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise OnwardError(f"output_padding={output_padding} must be below the stride or the dilation.")
        self._make_weights(in_channels, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        require_maps(x, self._rank, self.in_channels)
        return self._apply("ConvTranspose", x, pads=self.padding * 2, output_padding=self.output_padding)


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3


class SeparableConv2d(Module):
    """A filter for each channel on its own, then a 1x1 convolution that mixes the channels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        *,
        bias: bool = True,
    ) -> None:
        self.depthwise = Conv2d(
            in_channels, in_channels, kernel_size, stride, padding, dilation, groups=in_channels, bias=False
        )
        self.pointwise = Conv2d(in_channels, out_channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.pointwise(self.depthwise(x))
        return y
