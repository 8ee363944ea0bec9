"""A small network that was trained on the digits, in the forms that pretrained files come in."""

from functools import cache

import numpy as np

import onward
from onward import nn, optim
from onward.data import load_dataset


class Net(nn.Module):
    """Wants three channels of pixels from `low` to `high`."""

    def __init__(self, low=0.0, high=1.0):
        self.low, self.high = low, high
        self.conv1, self.norm = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv2, self.out = nn.Conv2d(16, 48, 7), nn.Linear(48, 10)

    def forward(self, x):
        x = self.norm(self.conv1((x - self.low) / (self.high - self.low))).relu()
        return self.out(self.conv2(x).relu().mean((2, 3)))


@cache
def digits(split="train"):
    rows = getattr(load_dataset("digits"), split)
    batch = rows.take(range(len(rows)))
    return batch.inputs["x"].repeat(3, axis=1), batch.target


@cache
def _weights():
    onward.manual_seed(0)
    net, schedule = Net(), optim.CosineDecay(8 * 45)
    trainer = onward.Trainer(net, "cross_entropy", optim.Adam(0.01, schedule=schedule))
    trainer.fit(digits(), epochs=8, batch_size=32, verbose=False)
    return net.state_dict()


def write(path, low=0.0, high=1.0, *, trained=True):
    net = Net(low, high)
    if trained:
        net.load_state_dict(_weights())
    onward.export(net, path, example=np.zeros((2, 3, 8, 8), np.float32))
    return path


def pairs(split="train", rows=None):
    """Another task on the same images: five classes of two digits each."""
    x, y = digits(split)
    return x[:rows], y[:rows] % 5
