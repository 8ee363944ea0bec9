"""A detector with two targets: where a digit lies on a canvas, and which digit it is."""

import numpy as np

import onward
from onward import nn, optim
from onward.data import load_dataset
from onward.nn import functional

SIDE = 16


def scenes(rows):
    """The canvases, and for each its box as (top, left, bottom, right) in 0..1 and its class."""
    digits = rows.take(range(len(rows)))
    corners = np.random.default_rng(0).integers(SIDE - 7, size=(len(rows), 2))
    canvases = np.zeros((len(rows), 1, SIDE, SIDE), np.float32)
    for canvas, digit, (top, left) in zip(canvases, digits.inputs["x"], corners, strict=True):
        canvas[:, top : top + 8, left : left + 8] = digit
    return canvases, {
        "box": np.hstack([corners, corners + 8]).astype(np.float32) / SIDE,
        "kind": digits.target,
    }


class Detector(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.BatchNorm2d(32), nn.ReLU()
        )
        self.box, self.kind = nn.Linear(32 * 10 * 10, 4), nn.Linear(32, 10)

    def forward(self, x):
        features = self.body(x)
        return {"box": self.box(features.flatten(1)).sigmoid(), "kind": self.kind(features.amax((2, 3)))}


def loss(output, target):
    """The terms are summed, and each is logged."""
    return {
        "box": 5 * functional.l1_loss(output["box"], target["box"]),
        "kind": functional.cross_entropy(output["kind"], target["kind"]),
    }


def iou(output, target):
    found, true = output["box"], target["box"]
    overlap = (np.minimum(found[:, 2:], true[:, 2:]) - np.maximum(found[:, :2], true[:, :2])).clip(0).prod(1)
    areas = sum((box[:, 2:] - box[:, :2]).prod(1) for box in (found, true))
    return overlap / (areas - overlap)


def main():
    onward.manual_seed(0)
    data = load_dataset("digits")
    trainer = onward.Trainer(Detector(), loss, optim.Adam(0.01, groups={"box": {"lr": 3e-4}}), ema=0.99)
    return trainer.fit(scenes(data.train), 12, 32, val=scenes(data.val), metrics=["accuracy", iou])[-1]


if __name__ == "__main__":
    main()
