"""Numbers that are large beside their spread, such as Unix times, keep their differences."""

import json
from pathlib import Path

import numpy as np
import pytest

from onward.data import load_dataset
from onward.errors import OnwardWarning
from tests.cli.results import table
from tests.cli.test_own_data import model_file
from tests.data.formats import csv_text, npz, parquet, write

HERE = Path()
STEPS = np.arange(40)


@pytest.mark.parametrize("offset", [1.7e9, 1.7e15 + 4321])
def test_labels_and_inputs_are_scaled_in_float64(onward, offset):
    ends = offset + 2 * STEPS
    write(HERE, {"a.parquet": parquet({"start": offset + STEPS, "end": ends})})
    onward("train mlp a.parquet --label end --epochs 60 --out run")
    onward("predict run a.parquet --out b.jsonl")
    onward("predict run a.parquet --out b.npy")
    printed = [float(row["end"]) for row in table(onward("predict run a.parquet").out)]
    np.testing.assert_allclose(printed, ends, rtol=0, atol=4)
    assert [json.loads(line)["end"] for line in Path("b.jsonl").read_text().splitlines()] == printed
    assert np.load("b.npy").ravel().tolist() == printed


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_the_mean_is_subtracted_from_an_array_in_float64(onward, dtype):
    model = model_file("m (float[n, 1] v) => (float[n, 1] out) {out = MatMul(v, w)}", w=[[1]])
    write(HERE, {"m.onnx": model, "a.npz": npz(x=(1_700_000_001 + STEPS[:, None]).astype(dtype))})
    result = onward("predict m.onnx a.npz --mean 1700000001 --std 2")
    assert ([float(row["output"]) for row in table(result.out)], result.err) == (list(STEPS / 2), "")


def test_what_stays_unscaled_and_is_blurred_gets_a_warning():
    write(HERE, {"a.csv": csv_text({"a": STEPS, "y": 1.7e9 + STEPS}), "a.npz": npz(x=STEPS, y=1.7e9 + STEPS)})
    for name, options in (("a.csv", {"standardize": False}), ("a.npz", {})):
        with pytest.warns(OnwardWarning, match="'y' are too close together for float32"):
            load_dataset(name, **options)
