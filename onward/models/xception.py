"""Xception (Chollet, 2016): residual blocks of separable convolutions."""

from itertools import pairwise
from typing import Any

from onward.data import DataInfo
from onward.frontend import nn
from onward.frontend.tensor import Tensor
from onward.models.sizing import ImageInput, count_outputs


def _separable(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.SeparableConv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """Goes through the given widths. A block that changes the width also halves the maps."""

    def __init__(self, *widths: int, first_relu: bool = True) -> None:
        layers = [layer for pair in pairwise(widths) for layer in (nn.ReLU(), *_separable(*pair))]
        self.body = nn.Sequential(*layers[0 if first_relu else 1 :])
        self.skip = nn.Sequential()
        if widths[0] != widths[-1]:
            self.body.append(nn.MaxPool2d(3, stride=2, padding=1))
            self.skip.append(nn.Conv2d(widths[0], widths[-1], 1, stride=2, bias=False))
            self.skip.append(nn.BatchNorm2d(widths[-1]))

    def forward(self, x: Tensor) -> Any:
        return self.body(x) + self.skip(x)


class Xception(nn.Module):
    def __init__(self, info: DataInfo, image_size: int | None = None) -> None:
        self.input = ImageInput(info, image_size)
        stride, padding = (1, 1) if self.input.is_small else (2, 0)
        self.stem = nn.Sequential(
            nn.Conv2d(self.input.channels, 32, 3, stride, padding, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=padding, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
        )
        self.blocks = nn.Sequential(
            Block(64, 128, 128, first_relu=False),
            Block(128, 256, 256),
            Block(256, 728, 728),
            *(Block(728, 728, 728, 728) for _ in range(8)),
            Block(728, 728, 1024),
        )
        self.top = nn.Sequential(*_separable(1024, 1536), nn.ReLU(), *_separable(1536, 2048), nn.ReLU())
        self.fc = nn.Linear(2048, count_outputs(info))

    def forward(self, x: Tensor) -> Any:
        return self.fc(self.top(self.blocks(self.stem(self.input(x)))).mean((2, 3)))
