"""What frozen weights cost: memory and checkpoints under LoRA, and the time of freezing in turn."""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onward
from benchmarks.side import memory_megabytes
from onward import nn, optim

LAYERS, WIDTH = 48, 1024  # 201 MB in float32
SHAPES, RANK = 8, 8
PEAK_GOAL, CHECKPOINT_GOAL = 550, 10
FILES = {
    "one file": (np.float32, False),
    "external data": (np.float32, True),
    "float16": (np.float16, False),
}


def main():
    argparse.ArgumentParser(prog="python -m benchmarks.frozen", description=__doc__).parse_args()
    print(f"MB beyond the imports. Goals: a peak under {PEAK_GOAL}, a checkpoint under {CHECKPOINT_GOAL}.")
    print(f"{'file':15}{'weights':>9}{'one shape':>11}{'each further':>14}{'peak':>7}{'checkpoint':>12}")
    for name, form in FILES.items():
        # Each task gets a process of its own, so that the peak is that of training alone.
        pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
        with pool, tempfile.TemporaryDirectory() as folder:
            pool.apply(write_model, (Path(folder), *form))
            weights, first, further, peak, checkpoint = pool.apply(measure_lora, (Path(folder),))
        print(f"{name:15}{weights:9.0f}{first:11.0f}{further:14.1f}{peak:7.0f}{checkpoint:12.1f}", flush=True)
    plain, in_turn, changed = time_freezing()
    print(f"\nA small step takes {plain * 1e3:.3f} ms.")
    print(f"After freezing and unfreezing it takes {in_turn / plain:.1f} times as long,")
    print(f"and after a change to a frozen weight {changed / plain:.1f} times.")


def write_model(folder, dtype, external):
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for i in range(LAYERS):
        weight = rng.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        weights.append(numpy_helper.from_array(weight.astype(dtype), f"w{i}"))
        nodes += [helper.make_node("MatMul", [last, f"w{i}"], [f"h{i}"])]
        nodes += [helper.make_node("Tanh", [f"h{i}"], [last := f"a{i}"])]
    ports = [
        [helper.make_tensor_value_info(name, weights[0].data_type, ["N", WIDTH])] for name in ("x", last)
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "stack", *ports, weights), opset_imports=[helper.make_opsetid("", 21)]
    )
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.data")


def measure_lora(folder):
    """Loads the file, steps on several batch shapes, and then runs `fit` with its checkpoints and export."""
    warnings.simplefilter("ignore")  # that a run on random labels has failed
    weights = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((32, WIDTH), np.float32), rng.integers(0, 10, 32)
    idle = memory_megabytes("VmRSS")
    model = onward.load(folder / "model.onnx").add_lora(RANK)
    trainer = onward.Trainer(model, "cross_entropy", optim.AdamW(), device="cpu")
    resident = []
    for rows in range(1, SHAPES + 1):
        trainer.step(x[:rows], y[:rows])
        resident.append(memory_megabytes("VmRSS") - idle)
    trainer.fit((x, y), 1, SHAPES, out=folder / "run", verbose=False)
    newest = max((folder / "run").glob("*/[0-9]*"))
    checkpoint = sum(path.stat().st_size for path in newest.iterdir()) / 2**20
    further = (resident[-1] - resident[0]) / (SHAPES - 1)
    return weights, resident[0], further, memory_megabytes("VmHWM") - idle, checkpoint


def time_freezing(rounds=2000):
    """The median step of a small model: as it is, after a GAN's change of turns, and after an assignment."""
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)).freeze("2.*")
    trainer = onward.Trainer(model, "mse", optim.SGD(1e-3), device="cpu")
    x, turns = np.ones((32, 16), np.float32), itertools.cycle(["2.*", "0.*"])
    changes = [
        lambda _: None,
        lambda _: model.train_only(next(turns)),
        lambda step: model[2].bias.assign(np.full(16, step / rounds)),
    ]
    medians = []
    for change in changes:
        times = []
        for step in range(rounds):
            change(step)
            start = time.perf_counter()
            trainer.step(x, x)
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return medians


if __name__ == "__main__":
    main()
