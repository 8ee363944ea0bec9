import threading
import tracemalloc

import numpy as np
import pytest

from onward.data import Samples, batches, load_dataset, order, samples
from onward.data.readers import spool
from onward.data.readers.tables import delimited
from onward.data.samples import LazyRows
from tests.data.formats import csv_text, everything, npy, npz, picture, write

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (12, 8, 8, 3), np.uint8)
X, Y = RANDOM.normal(size=(12, 5)), np.arange(12) % 3
SETS = {
    "x.npy": {"x.npy": npy(np.asfortranarray(X)), "y.npy": npy(Y)},
    "stored.npz": {"stored.npz": npz(x=PIXELS, y=Y)},
    "packed.npz": {"packed.npz": npz(np.savez_compressed, x=X, y=Y)},
    "set.csv": {"set.csv": csv_text({"a": X[:, 0], "b": list("uvw" * 4), "y": Y})},
    "set": {f"set/{Y[row]}/{row}.png": picture(image) for row, image in enumerate(PIXELS)},
}


def epoch(rows, **options):
    return [vars(batch) for batch in batches(rows, 2, shuffle=True, seed=3, epoch=1, **options)]


@pytest.mark.parametrize("name", SETS)
def test_mapped_and_overlapped_data_gives_the_same_batches_and_resumes(tmp_path, monkeypatch, name):
    path = write(tmp_path, SETS[name]) / name
    expected = epoch(load_dataset(path).train)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 8)
    monkeypatch.setattr(order, "SLOW_SECONDS", 0)
    mapped = load_dataset(path).train
    np.testing.assert_equal(epoch(mapped), expected)
    np.testing.assert_equal(epoch(mapped, start=4), expected[2:])


@pytest.mark.parametrize("name", ["x.npy", "stored.npz", "set.csv"])
def test_large_data_is_never_held_whole(tmp_path, monkeypatch, name):
    x, y = np.ones((20_000, 40)), np.arange(20_000) % 2
    header = ",".join(f"c{column}" for column in range(40))
    text = f"{header},y\n" + "".join(f"{'1,' * 40}{label}\n" for label in y)
    write(tmp_path, {"x.npy": npy(x), "y.npy": npy(y), "stored.npz": npz(x=x, y=y), "set.csv": text})
    monkeypatch.setattr("onward.data.text._SCAN_BYTES", 1 << 16)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1 << 16)
    monkeypatch.setattr(samples, "_SCAN_ELEMENTS", 1 << 14)
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 1 << 17)
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 1 << 12)
    tracemalloc.start()
    try:
        rows = load_dataset(tmp_path / name).train.subset(np.arange(15_000))
        count = sum(map(len, batches(rows, 500, shuffle=True)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 15_000
    assert peak < x.astype(np.float32).nbytes


def test_a_subset_of_a_subset_keeps_rows_and_targets_together():
    batch = everything(Samples(X, Y).subset(np.array([7, 2, 9])).head(2))
    np.testing.assert_equal(vars(batch), {"inputs": {"x": X[[7, 2]]}, "target": Y[[7, 2]]})


@pytest.mark.parametrize(("slow_seconds", "threads"), [(0, 2), (1e9, 1)])
def test_only_slow_loading_gets_a_thread(monkeypatch, slow_seconds, threads):
    monkeypatch.setattr(order, "SLOW_SECONDS", slow_seconds)
    seen = set()

    def read(rows):
        seen.add(threading.get_ident())
        if 11 in rows:
            raise KeyError("the last row")
        return X[rows]

    taken = []
    with pytest.raises(KeyError, match="the last row"):
        taken.extend(batches(Samples({"x": LazyRows(12, read)}), 1))
    assert (len(seen), len(taken)) == (threads, 11)
