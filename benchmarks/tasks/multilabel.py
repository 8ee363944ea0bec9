"""Collages of four CIFAR-10 photos, listed in a table with the classes that they show."""

import csv
from functools import partial

import numpy as np
import torch
from PIL import Image

from benchmarks.tasks import Result, _references
from onward.data import load_dataset


def write(folder, data_dir):
    data = load_dataset("cifar10", data_dir=data_dir / "cifar10")
    for split, rows, count in (("train", data.train, 600), ("test", data.val, 500)):
        (folder / split).mkdir()
        table = [("image", "labels")]
        for number in range(count):
            four = rows.take(range(4 * number, 4 * number + 4))
            pixels = four.inputs["x"].reshape(2, 2, 3, 32, 32).transpose(0, 3, 1, 4, 2).reshape(64, 64, 3)
            Image.fromarray((pixels * 255).astype(np.uint8)).save(folder / (name := f"{split}/{number}.png"))
            table.append((name, ";".join(sorted({data.info.class_names[n] for n in four.target}))))
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(table)


def _read(path):
    files, cells = zip(*list(csv.reader(path.read_text().splitlines()))[1:], strict=True)
    names = sorted({name for cell in cells for name in cell.split(";")})
    flags = torch.tensor([[name in cell.split(";") for name in names] for cell in cells])
    return _references.read_images(path.parent / file for file in files), flags


def reference(data, lr):
    net, (x, y), (test_x, test_y) = _references.resnet(), _read(data / "train.csv"), _read(data / "test.csv")
    net.fc = torch.nn.Linear(512, y.shape[1])

    def loss_of(chosen):
        (images,) = _references.shifted(x[chosen])
        images = torch.where(torch.rand(len(chosen), 1, 1, 1) < 0.5, images.flip(-1), images)
        return torch.nn.functional.binary_cross_entropy_with_logits(net(images), y[chosen].float())

    _references.train(net, loss_of, len(x), lr=lr, epochs=10, batch_size=32)
    with torch.no_grad():
        found = net(test_x) > 0
    return (2 * (found & test_y).sum(0) / (found.sum(0) + test_y.sum(0))).mean().item()


def compare(bench):
    data = bench.made("collages", partial(write, data_dir=bench.data_dir))
    ours = partial(
        bench.score,
        bench.made("resnet-hub", _references.write_resnet),
        data / "train.csv",
        data / "test.csv",
        "f1",
    )
    theirs = max(
        bench.kept(f"multilabel-reference-{lr}", partial(reference, data, lr)) for lr in (1e-3, 3e-3)
    )
    yield Result("multilabel", "f1", bench.kept("multilabel", ours), theirs)
