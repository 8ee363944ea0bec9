"""Trains for ever on two ranks, until rank 1 fails in the way that is named."""

import os
import signal
import sys
import time

import numpy as np

import onward
from onward import nn, optim

trainer = onward.Trainer(nn.Linear(2, 2), "mse", optim.SGD(), device="cpu", target="portable")
batch = np.ones((2, 2), np.float32)
trainer.step(batch, batch)
os.write(1, f"pid {os.getpid()}\n".encode())
trainer.step(batch, batch)
failures = {
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stalls": lambda: time.sleep(3600),
    "goes on": lambda: None,
}
if sys.argv[1] == "stalls":
    trainer._stepper.world._timeout = (
        float(os.environ["ONWARD_TIMEOUT"]) / 100
    )  # starting up must not trip it
if trainer.global_rank == 1:
    failures[sys.argv[1]]()
while True:
    trainer.step(batch, batch)
