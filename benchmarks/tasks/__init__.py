"""Each task with its default flags, beside the usual PyTorch recipe from the same weights.

A task is one file here, with a function `compare(bench)` that yields a `Result` for each of its cases.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.fine_tuning import onward, written


class Result(NamedTuple):
    case: str
    metric: str
    onward: float
    reference: float


@dataclass(frozen=True)
class Bench:
    data_dir: Path  # holds mnist/, cifar10/ and imdb/, each with its official files
    out: Path
    seed: int
    threads: int

    def made(self, name, write):
        """A folder that `write(folder)` fills, once for all runs."""
        return written(self.out / name, write)

    def kept(self, name, measure):
        """The result of `measure()`, once for each seed, so that an interrupted comparison goes on."""
        record = self.out / f"{name}-{self.seed}.json"
        if not record.exists():
            record.write_text(json.dumps(measure()))
        return json.loads(record.read_text())

    def train(self, model, data, *flags):
        run = Path(tempfile.mkdtemp(dir=self.out))
        onward("train", model, data, "--seed", self.seed, "--out", run, "--threads", self.threads, *flags)
        return run

    def score(self, model, train, test, metric, *flags):
        """Runs `onward train` and `onward eval`."""
        run = self.train(model, train, *flags)
        found = onward("eval", run, test, "--json", "--threads", self.threads)
        shutil.rmtree(run)
        return json.loads(found)[metric]
