"""Padding and resizing."""

import math
from collections.abc import Sequence

import numpy as np

from onward.errors import OnwardError, ShapeError
from onward.frontend.nn.arguments import Sizes, one_of, per_axis
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import op

PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# PyTorch's name -> ONNX's name, and the number of spatial axes that it stands for.
_RESIZE_MODES = {
    "nearest": ("nearest", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds a pair (before, after) for the last axis, then one for the axis before it, and so on."""
    one_of("mode", mode, PADDING_MODES)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(f"{list(pad)} is not a pair of widths for each of the last axes of {x.value.type}.")
    rest = [0] * (x.ndim - len(pad) // 2)
    before, after = [*rest, *pad[0::2][::-1]], [*rest, *pad[1::2][::-1]]
    if mode == "reflect" and any(max(b, a) >= n for b, a, n in zip(before, after, x.shape, strict=True)):
        raise ShapeError(f"{x.value.type} is too small to be reflected by {list(pad)}.")
    return Tensor(op.Pad(x.value, before + after, value or None, mode=PADDING_MODES[mode])) if any(pad) else x


def interpolate(
    x: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Tensor:
    """Resizes the axes after the batch and the channels."""
    kind, rank = _RESIZE_MODES[one_of("mode", mode, _RESIZE_MODES)]
    if x.ndim < 3 or rank not in (None, x.ndim - 2):
        raise ShapeError(
            f"Mode {mode!r} resizes {rank or 'the'} spatial axes, but the input is {x.value.type}."
        )
    if kind == "nearest" and (align_corners or antialias):
        raise OnwardError("align_corners and antialias need a linear or a cubic mode.")
    scales, sizes = _scales_and_sizes(x, size, scale_factor)
    if kind == "nearest":
        return _nearest(x, scales, sizes)
    resized = op.Resize(
        x.value,
        None,
        None if scales is None else np.array([1, 1, *scales], np.float32),
        [*x.shape[:2], *sizes] if scales is None else None,
        mode=kind,
        coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coeff_a=-0.5 if antialias else -0.75,
    )
    return Tensor(resized)


def _scales_and_sizes(
    x: Tensor, size: Sizes | None, scale_factor: float | Sequence[float] | None
) -> tuple[list[float] | None, Sequence[int]]:
    rank = x.ndim - 2
    if size is not None and scale_factor is None:
        return None, per_axis("size", size, rank)
    if size is not None or scale_factor is None:
        raise OnwardError("Give either size or scale_factor.")
    scales = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    sizes = [math.floor(length * scale) for length, scale in zip(x.shape[2:], scales, strict=False)]
    if len(scales) != rank or min(sizes) < 1:
        raise ShapeError(f"{x.value.type} cannot be scaled by {scale_factor}.")
    return scales, sizes


def _nearest(x: Tensor, scales: list[float] | None, sizes: Sequence[int]) -> Tensor:
    lengths = x.shape[2:]
    factors = scales or [size / length for size, length in zip(sizes, lengths, strict=True)]
    if all(float(factor).is_integer() for factor in factors):
        whole_factors = np.array([1, 1, *factors], np.float32)
        rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return Tensor(op.Resize(x.value, None, whole_factors, **rule))
    # Resize divides by the factor where PyTorch multiplies by its inverse, and the two round differently.
    y = x.value
    for axis, (length, size, factor) in enumerate(zip(lengths, sizes, factors, strict=True), 2):
        sources = np.arange(size, dtype=np.float32) * np.float32(1 / factor)
        y = y.take(np.minimum(sources.astype(np.int64), length - 1), axis)
    return Tensor(y)


class Upsample(Module):
    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.align_corners = size, scale_factor, align_corners
        self.mode = one_of("mode", mode, _RESIZE_MODES)

    def forward(self, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)
