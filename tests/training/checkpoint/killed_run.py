"""Trains in child processes, killing each at a seeded random moment until one finishes.

It prints a word for each death. The children are forked before ONNX Runtime has made a session, so that
the imports are paid for once. Ranks cannot fork, so --die-at makes one attempt. With no flag, nothing dies.
"""

import argparse
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np

from onward import Trainer, nn, optim
from onward.data import Samples
from onward.data.augment import CropAndFlip

EPOCHS = 3
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def train(folder):
    generator = np.random.default_rng(0)
    images, labels = generator.integers(0, 256, (44, 3, 8, 8), np.uint8), generator.integers(0, 3, 44)
    rows = Samples(images, labels, pixels=["x"], augmentation=CropAndFlip(2))
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(0.3), nn.Linear(192, 3))
    optimizer = optim.Adam(0.01, schedule=optim.CosineDecay(18))
    trainer = Trainer(model, "cross_entropy", optimizer, accumulate=2, threads=1, dist_option="sparseTopK")
    warnings.filterwarnings("ignore", "The run has failed")  # the labels are random
    trainer.fit(rows, EPOCHS, 4, val=rows, out=folder, resume=True, checkpoint_every=0, verbose=False)


def die_at(folder, count, delay):
    """At the `count`th file operation in the folder, or `delay` seconds later, wherever the run is then."""
    left = [count]

    def watch(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(folder)):
            left[0] -= 1
            if left[0] == 0 and delay:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            elif left[0] == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def train_through_deaths(folder, chance):
    while True:
        count, delay = chance.randint(5, 70), chance.choice([0, 0, chance.uniform(0, 0.01)])
        if (child := os.fork()) == 0:
            die_at(folder, count, delay)
            train(folder)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            sys.exit(code)
        print("saving" if (folder / "checkpoint/.partial").exists() else "elsewhere", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed")
    parser.add_argument("--die-at", type=int, default=0)
    given = parser.parse_args()
    if given.seed:
        train_through_deaths(given.folder, random.Random(given.seed))
    else:
        die_at(given.folder, given.die_at, 0)
        train(given.folder)
