"""Trains `cnn` on MNIST on two ranks with each exchange option, and prints a table beside SINGA's figures."""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.distributed.rank import on_this_host

PUBLISHED = {
    "fp32": 0.9831,
    "fp16": 0.9821,
    "partialUpdate": 0.9825,
    "sparseTopK": 0.9747,
    "sparseThreshold": 0.9799,
}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.distributed.accuracy", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--options", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()  # the others go to `onward train`, such as --data-dir
    if options.rank:
        return train_and_count(flags)
    print("| Option | Test accuracy | SINGA's | Bytes per step | Seconds |\n|---|---:|---:|---:|---:|")
    for option in options.options:
        with tempfile.TemporaryDirectory() as out:
            rank = [sys.executable, "-m", __spec__.name, "--rank", "--op", option, "--out", out, *flags]
            sent = subprocess.run([*on_this_host(2), *rank], stdout=subprocess.PIPE, check=True).stdout
            epochs = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        accuracy, seconds = epochs[-1]["val_accuracy"], sum(epoch["seconds"] for epoch in epochs)
        print(
            f"| `{option}` | {accuracy:.2%} | {PUBLISHED[option]:.2%} | {int(sent):,} | {seconds:.0f} |",
            flush=True,
        )
    return None


def train_and_count(flags):
    """Runs the command itself. Rank 0 prints what it has sent for each update, on average."""
    from onward import cli
    from onward.runtime import current_world

    with suppress(SystemExit):
        cli.main(["train", "cnn", "mnist", "--lr", "0.01", "--device", "cpu", "--quiet", *flags])
    if current_world().global_rank == 0:
        checkpoint = max(Path(flags[flags.index("--out") + 1], "checkpoint").glob("*/checkpoint.json"))
        print(current_world().bytes_sent // json.loads(checkpoint.read_text())["progress"]["updates"])


if __name__ == "__main__":
    main()
