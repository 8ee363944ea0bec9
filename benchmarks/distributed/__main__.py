"""Two ranks of one thread: against twice one rank on ResNet-18, and against PyTorch's on `cnn`."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.distributed.rank import measure, on_this_host


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--only", choices=("scaling", "pytorch"))
    parser.add_argument("--workload", help="instead of resnet18 and cnn")
    parser.add_argument("--target", choices=("auto", "native", "portable"), default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for each side in each round")
    options = parser.parse_args()
    for name, compare in {"scaling": scaling, "pytorch": against_pytorch}.items():
        if options.only in (None, name):
            compare(options)


def scaling(options):
    job = {"workload": options.workload or "resnet18", "seconds": options.seconds, "target": options.target}
    rounds = [[measure(on_this_host(n), **job)["seconds"] for n in (1, 2)] for _ in range(options.rounds)]
    report(f"{job['workload']}, one rank's step over two ranks' (goal 0.90)", rounds)


def against_pytorch(options):
    job, rounds = {"workload": options.workload or "cnn", "seconds": options.seconds}, []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            theirs = [
                measure(
                    on_this_host(2),
                    **job,
                    side="torch",
                    store=str(Path(folder, str(last))),
                    channels_last=last,
                )
                for last in (False, True)
            ]
        ours = measure(on_this_host(2), **job, target=options.target)
        rounds.append([min(found["seconds"] for found in theirs), ours["seconds"]])
    report(f"{job['workload']}, DistributedDataParallel's step over Onward's (goal 1.00)", rounds)


def report(title, rounds):
    ratios = [first / second for first, second in rounds]
    first, second = (1e3 * statistics.median(side) for side in zip(*rounds, strict=True))
    print(
        f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}), "
        f"{first:.2f} ms over {second:.2f} ms",
        flush=True,
    )


if __name__ == "__main__":
    main()
