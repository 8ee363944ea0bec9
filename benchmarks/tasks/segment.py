"""MNIST's digits 0 to 4, painted on CIFAR-10's photos. The reference is a U-Net on the same ResNet-18."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from benchmarks.tasks import Result, _references
from onward.data import load_dataset

SIDE, CLASSES = 64, 6


def write(folder, data_dir):
    photos, digits = (load_dataset(name, data_dir=data_dir / name) for name in ("cifar10", "mnist"))
    generator = np.random.default_rng(0)
    for split, part, count in (("train", "train", 300), ("test", "val", 200)):
        backgrounds, shapes = getattr(photos, part), getattr(digits, part)
        drawn = iter(np.flatnonzero(shapes.target < CLASSES - 1))
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for number in range(count):
            photo = (backgrounds.take([number]).inputs["x"][0].transpose(1, 2, 0) * 255).astype(np.uint8)
            image, mask = Image.fromarray(photo).resize((SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
            for _ in range(2):
                digit = shapes.take([next(drawn)])
                stencil = Image.fromarray(digit.inputs["x"][0, 0] > 0.2).resize((36, 36))
                corner = tuple(generator.integers(-4, SIDE - 32, 2).tolist())
                image.paste(tuple(generator.integers(256, size=3).tolist()), corner, stencil)
                mask.paste(int(digit.target[0]) + 1, corner, stencil)
            image.save(folder / split / f"images/{number}.png")
            mask.save(folder / split / f"masks/{number}.png")


def _block(inputs, outputs):
    layers = (
        (nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()) for n in (inputs, outputs)
    )
    return nn.Sequential(*(layer for three in layers for layer in three))


class UNet(nn.Module):
    """With the decoder of segmentation_models_pytorch."""

    def __init__(self):
        super().__init__()
        self.body, self.head = _references.resnet(), nn.Conv2d(16, CLASSES, 3, padding=1)
        self.blocks = nn.ModuleList(map(_block, (768, 384, 192, 128, 32), (256, 128, 64, 32, 16)))

    def forward(self, x):
        body = self.body
        skips = [body.bn1(body.conv1(x)).relu()]
        x = functional.max_pool2d(skips[0], 3, 2, 1)
        for stage in (body.layer1, body.layer2, body.layer3, body.layer4):
            skips.append(x := stage(x))
        skips.pop()
        for block in self.blocks:
            x = functional.interpolate(x, scale_factor=2)
            x = block(torch.cat([x, skips.pop()], 1) if skips else x)
        return self.head(x)


def _read(folder):
    masks = [np.asarray(Image.open(path)) for path in sorted(folder.glob("masks/*"))]
    return _references.read_images(sorted(folder.glob("images/*"))), torch.tensor(np.stack(masks)).long()


def reference(data, lr):
    net, (x, y), (test_x, test_y) = UNet(), _read(data / "train"), _read(data / "test")

    def loss_of(chosen):
        images, masks = _references.shifted(x[chosen], y[chosen])
        logits, hot = net(images), functional.one_hot(masks, CLASSES).movedim(-1, 1)
        dice = 2 * (logits.softmax(1) * hot).sum((0, 2, 3)) / (logits.softmax(1) + hot).sum((0, 2, 3))
        return functional.cross_entropy(logits, masks) + 1 - dice.mean()

    _references.train(net, loss_of, len(x), lr=lr, epochs=10, batch_size=8)
    with torch.no_grad():
        found = net(test_x).argmax(1)
    return np.mean(
        [((found == n) & (test_y == n)).sum() / ((found == n) | (test_y == n)).sum() for n in range(CLASSES)]
    ).item()


def compare(bench):
    data = bench.made("digits-on-photos", partial(write, data_dir=bench.data_dir))
    ours = partial(
        bench.score, bench.made("resnet-hub", _references.write_resnet), data / "train", data / "test", "miou"
    )
    theirs = bench.kept("segment-reference", partial(reference, data, 1e-3))
    yield Result("segment", "miou", bench.kept("segment", ours), theirs)
