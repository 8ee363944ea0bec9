"""Reads each kind of data, and one shuffled epoch of it, at a usual size and at ten times that.

Time should grow tenfold, and memory hardly at all. Memory is the peak that the process holds beyond its
imports, without the pages of mapped files, which the system takes back when it needs them. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

from onward.data import batches, load_dataset
from onward.data.readers import spool

RANDOM = np.random.default_rng(0)
BLOCK = 1000  # rows that are drawn once, and written again and again


def block_of_table():
    numbers = {f"n{column}": RANDOM.normal(size=BLOCK).round(4) for column in range(18)}
    return pa.table(numbers | {name: RANDOM.choice(list("abcde"), BLOCK) for name in ("group", "label")})


def write_npy(folder, rows):
    np.save(folder / "x.npy", np.broadcast_to(RANDOM.integers(0, 256, (28, 28), np.uint8), (rows, 28, 28)))
    np.save(folder / "y.npy", np.arange(rows) % 10)
    return folder / "x.npy"


def write_npz(folder, rows):
    np.savez(
        folder / "set.npz", x=np.broadcast_to(RANDOM.normal(size=100), (rows, 100)), y=np.arange(rows) % 10
    )
    return folder / "set.npz"


def write_csv(folder, rows):
    table = pa.concat_tables([block_of_table()] * (rows // BLOCK))
    pyarrow.csv.write_csv(table, folder / "set.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
    return folder / "set.csv"


def write_parquet(folder, rows):
    pyarrow.parquet.write_table(
        pa.concat_tables([block_of_table()] * (rows // BLOCK)), folder / "set.parquet"
    )
    return folder / "set.parquet"


def write_json_lines(folder, rows):
    lines = "".join(json.dumps(record) + "\n" for record in block_of_table().to_pylist())
    (folder / "set.jsonl").write_text(lines * (rows // BLOCK))
    return folder / "set.jsonl"


def write_images(folder, rows):
    Image.fromarray(RANDOM.integers(0, 256, (96, 96, 3), np.uint8)).save(folder / "one.jpg")
    content = (folder / "one.jpg").read_bytes()
    for row in range(rows):
        (folder / "set" / str(row % 10)).mkdir(parents=True, exist_ok=True)
        (folder / "set" / str(row % 10) / f"{row}.jpg").write_bytes(content)
    return folder / "set"


CASES = {
    ".npy, 28x28 bytes": (write_npy, 60_000),
    ".npz, 100 float64": (write_npz, 60_000),
    "CSV, 20 columns": (write_csv, 100_000),
    "Parquet, 20 columns": (write_parquet, 100_000),
    "JSON Lines, 20 columns": (write_json_lines, 10_000),
    "JPEG files, 96x96": (write_images, 1000),
}


def held_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path, in_memory_bytes):
    """CPU seconds, so that other programs do not count, and the peak of memory."""
    import onward.data.readers.folders
    import onward.data.readers.tables  # noqa: F401

    spool.IN_MEMORY_BYTES = in_memory_bytes
    held, done = [held_bytes()], threading.Event()

    def watch():
        while not done.wait(0.02):
            held.append(held_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    for _ in batches(load_dataset(path).train, 64, shuffle=True):
        pass
    done.set()
    return time.process_time() - start, max(*held, held_bytes()) - held[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--in-memory-mib", type=int, default=4, help="stream data above this, so that both sizes are streamed"
    )
    parser.add_argument("kinds", nargs="*", help="only the kinds whose names hold one of these words")
    options = parser.parse_args()
    limit = options.in_memory_mib << 20
    cases = {name: case for name, case in CASES.items() if any(k in name for k in options.kinds or [""])}
    print("| Data | Rows | CPU seconds | At ten times | Memory, MB | At ten times |\n" + "|---" * 6 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name, (write, rows) in cases.items():
            results = []
            for count in (rows, 10 * rows):
                with tempfile.TemporaryDirectory() as folder:
                    results.append(fresh.submit(measure, write(Path(folder), count), limit).result())
            (seconds, held), (more_seconds, more_held) = results
            figures = f"{seconds:.2f} | {more_seconds:.2f} | {held / 1e6:.0f} | {more_held / 1e6:.0f}"
            print(f"| {name} | {rows:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
