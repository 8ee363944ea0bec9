"""A model's input layer and number of outputs, which follow from the data."""

import numpy as np

from onward.data import DataInfo
from onward.errors import ShapeError
from onward.frontend import nn
from onward.frontend.tensor import Tensor

# Up to this size, a deep model's stem keeps the resolution.
_SMALL_IMAGE = 64


def count_outputs(info: DataInfo) -> int:
    return info.classes or info.target_size


class ImageInput(nn.Module):
    """Takes images in 0..1 at the data's own size. Normalises them, and resizes them to `size` if given."""

    def __init__(self, info: DataInfo, size: int | None) -> None:
        self.shape = info.shape
        self.channels = info.shape[0]
        self.size = info.shape[1:] if size is None else (size, size)
        self.is_small = max(self.size) <= _SMALL_IMAGE
        self.mean = np.array(info.mean or 0, np.float32).reshape(-1, 1, 1)
        self.scale = 1 / np.array(info.std or 1, np.float32).reshape(-1, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape or x.dtype.kind in "biu":
            raise ShapeError(
                f"The input is {x.dtype}{list(x.shape)}, but the model takes floats from 0 to 1 of shape "
                f"[batch, {', '.join(map(str, self.shape))}]."
            )
        x = (x - self.mean) * self.scale
        if self.size == self.shape[1:]:
            return x
        skips_pixels = any(old > 2 * new for old, new in zip(self.shape[1:], self.size, strict=True))
        return nn.functional.interpolate(x, self.size, mode="bilinear", antialias=skips_pixels)
