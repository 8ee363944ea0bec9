"""Networks that classify images."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def classifier(features, info):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, info.classes))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.adds = 6 * inputs, inputs == outputs and stride == 1
        self.body = nn.Sequential(
            unit(inputs, wide, activation=nn.ReLU6),
            unit(wide, wide, 3, stride, wide, nn.ReLU6),
            unit(wide, outputs, activation=nn.Identity),
        )

    def forward(self, x):
        return self.body(x) + x if self.adds else self.body(x)


def mobilenet(info):
    """After MobileNetV2."""
    layers, width = [unit(3, 16, 3, 2, activation=nn.ReLU6)], 16
    for outputs, count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for position in range(count):
            layers.append(InvertedResidual(width, outputs, 1 if position else stride))
            width = outputs
    return nn.Sequential(*layers, unit(width, 1280, activation=nn.ReLU6), classifier(1280, info))


class DenseLayer(nn.Module):
    def __init__(self, inputs, growth):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.ReLU(),
            unit(inputs, 4 * growth),
            nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
        )

    def forward(self, x):
        return torch.cat([x, self.body(x)], 1)


def densenet(info, growth=12, depth=6):
    """After DenseNet-BC for small images."""
    layers, width = [nn.Conv2d(3, 2 * growth, 3, padding=1, bias=False)], 2 * growth
    for _ in range(3):
        layers += [DenseLayer(width + i * growth, growth) for i in range(depth)]
        width += depth * growth
        layers += [unit(width, width // 2), nn.AvgPool2d(2)]
        width //= 2
    return nn.Sequential(*layers, classifier(width, info))


class UNet(nn.Module):
    """Its map of scores is averaged, so that it takes the same labels as the others."""

    def __init__(self, info, widths=(16, 32, 64, 128)):
        super().__init__()

        def twice(inputs, outputs):
            return nn.Sequential(unit(inputs, outputs, 3), unit(outputs, outputs, 3))

        self.down = nn.ModuleList(map(twice, (3, *widths[:-1]), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.out = nn.Conv2d(widths[0], info.classes, 1)

    def forward(self, x):
        skipped = [self.down[0](x)]
        for layer in self.down[1:]:
            skipped.append(layer(F.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for grow, layer in zip(self.grow, self.up, strict=True):
            x = layer(torch.cat([skipped.pop(), grow(x)], 1))
        return self.out(x).mean((2, 3))


class VisionTransformer(nn.Module):
    def __init__(self, info, width=192, layers=6, patch=4):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.token = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.positions = nn.Parameter(torch.randn(1, (info.shape[1] // patch) ** 2 + 1, width) / 50)
        settings = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 3, 4 * width, **settings) for _ in range(layers))
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, info.classes))

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.out(self.blocks(tokens + self.positions)[:, 0])


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mix(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(info, widths=(40, 80, 160)):
    """After ConvNeXt."""
    layers = []
    for inputs, width in pairwise((3, *widths)):
        patch = 4 if inputs == 3 else 2
        layers += [nn.Conv2d(inputs, width, patch, patch), ConvNeXtBlock(width), ConvNeXtBlock(width)]
    return nn.Sequential(*layers, classifier(widths[-1], info))


class GroupedBottleneck(nn.Module):
    """With squeeze and excitation."""

    def __init__(self, width, groups):
        super().__init__()
        inner = width // 2
        self.body = nn.Sequential(
            unit(width, inner),
            unit(inner, inner, 3, groups=groups),
            unit(inner, width, activation=nn.Identity),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, 16, 1), nn.SiLU(), nn.Conv2d(16, width, 1), nn.Sigmoid()
        )

    def forward(self, x):
        y = self.body(x)
        return F.relu(x + y * self.gate(y))


def resnext(info, widths=(128, 256, 512), groups=16):
    """After SE-ResNeXt, with groups of 4, 8 and 16 channels."""
    layers = [unit(3, 32, 3)]
    for inputs, width in pairwise((32, *widths)):
        layers += [unit(inputs, width, 1, 2), *(GroupedBottleneck(width, groups) for _ in range(2))]
    return nn.Sequential(*layers, classifier(widths[-1], info))


def odd_channels(info):
    """No count of channels is a multiple of a vector's lanes, and the last depthwise layer doubles them."""
    return nn.Sequential(
        *(
            unit(3, 13, 5),
            unit(13, 27, 3),
            nn.MaxPool2d(3, 2),
            unit(27, 27, 5, groups=27, activation=nn.SiLU),
        ),
        *(unit(27, 51, 3, 2), unit(51, 75, 3, groups=3), unit(75, 150, 3, groups=75), unit(150, 101)),
        classifier(101, info),
    )


def volumes(info, widths=(16, 32, 64)):
    """Takes the channels of an image for the slices of a volume."""
    layers = [nn.Unflatten(1, (1, info.shape[0]))]
    for inputs, width in pairwise((1, *widths)):
        convolution = nn.Conv3d(inputs, width, 3, padding=1)
        layers += [convolution, nn.GroupNorm(4, width), nn.LeakyReLU(), nn.MaxPool3d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(widths[-1], info.classes))


def wide_mlp(info, widths=(2048, 2048, 1000)):
    layers = [nn.Flatten()]
    for inputs, width in pairwise((math.prod(info.shape), *widths)):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], info.classes))
