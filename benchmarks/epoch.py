"""How long an epoch of `onward train` takes, as a multiple of the sum of its steps.

Usage: python -m benchmarks.epoch cnn mnist [flags of `onward train`]

An epoch runs from one line of metrics.jsonl to the next, so it includes batching, evaluation and the
checkpoint. The first, which compiles, is left out.
"""

import itertools
import sys
import tempfile
import time
from contextlib import suppress
from unittest.mock import patch

from onward.cli import main
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.step.stepper import Stepper


def measure(arguments):
    """(seconds, seconds inside steps) for each epoch but the first."""
    marks, in_steps = [], 0.0
    step, append = Stepper.train, RunFolder.append_metrics

    def timed_step(*args, **kwargs):
        nonlocal in_steps
        start = time.perf_counter()
        score = step(*args, **kwargs)
        in_steps += time.perf_counter() - start
        return score

    def mark(*args):
        append(*args)
        marks.append((time.perf_counter(), in_steps))

    with (
        patch.object(Stepper, "train", timed_step),
        patch.object(RunFolder, "append_metrics", mark),
        tempfile.TemporaryDirectory() as folder,
        suppress(SystemExit),
    ):
        main(["train", "--epochs", "3", "--out", folder, *arguments])
    return [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks)]


if __name__ == "__main__":
    for seconds, in_steps in measure(sys.argv[1:]):
        print(f"epoch {seconds:.2f} s, steps {in_steps:.2f} s, ratio {seconds / in_steps:.3f}")
