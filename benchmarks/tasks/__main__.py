import argparse
import importlib
import pkgutil
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import tasks
from benchmarks.fine_tuning import shown


def main():
    found = (module.name for module in pkgutil.iter_modules(tasks.__path__))
    names = [name for name in found if not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=tasks.__doc__)
    parser.add_argument("data_dir", type=Path, help="holds mnist/, cifar10/ and imdb/")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default="runs/tasks")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    scores = defaultdict(list)
    for name in options.only:
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            bench = tasks.Bench(options.data_dir, options.out, seed, options.threads)
            for result in importlib.import_module(f"{tasks.__name__}.{name}").compare(bench):
                print(f"seed {seed}: {result}", flush=True)
                scores[result.case, result.metric].append((result.onward, result.reference))
    print("| Case | Metric | Onward | Reference |")
    for (case, metric), pairs in scores.items():
        print(f"| {case} | {metric} | {' | '.join(map(shown, zip(*pairs, strict=True)))} |")


if __name__ == "__main__":
    main()
