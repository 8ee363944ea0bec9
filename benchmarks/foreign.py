"""Networks that Onward has no model of, in PyTorch. They are timed as imported files only."""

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


class GRUClassifier(nn.Module):
    def __init__(self, info, width=96):
        super().__init__()
        self.embedding = nn.Embedding(len(info.vocabulary), width)
        self.gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * width, info.classes)

    def forward(self, x):
        return self.out(self.gru(self.embedding(x))[0].mean(1))


FOREIGN = {
    "mobilenet": mobilenet,
    "densenet": densenet,
    "unet": UNet,
    "vit": VisionTransformer,
    "gru": GRUClassifier,
}
