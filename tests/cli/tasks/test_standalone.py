"""A standalone file, run by plain ONNX Runtime, gives the answers of `predict`."""

import csv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from tests.cli.results import table
from tests.cli.tasks.material import write_backbone, write_photos


def standalone(onward):
    onward("export run --standalone --out alone.onnx")
    onnx.checker.check_model("alone.onnx", full_check=True)
    return onnxruntime.InferenceSession("alone.onnx")


def assert_answers_photos(onward, tolerance):
    session = standalone(onward)
    for row in table(onward("predict run photos").out):
        image = np.asarray(Image.open(row["file"]).convert("RGB"))
        label, probabilities = session.run(["label", "probabilities"], {"image": image[None]})
        assert str(label[0]) == row["label"]
        assert probabilities.max() == pytest.approx(float(row["probability"]), abs=tolerance)


@pytest.mark.parametrize(
    ("opset", "end", "flags"),
    [
        (17, "Identity", "--classes 2 --mean 0.4,0.5,0.6 --std 0.2"),
        (9, "Softmax", "--classes 2 --image-size 20"),
        (13, "LogSoftmax", ""),
        (21, "Sigmoid", "--classes 1"),
    ],
)
def test_photos_of_mixed_sizes(onward, opset, end, flags):
    write_photos()
    write_backbone(opset=opset, end=end)
    onward("train backbone.onnx photos --optimizer adam --lr 0.02 --epochs 4 --out run", flags)
    assert_answers_photos(onward, 1e-3)


@pytest.mark.parametrize("name", ["mnist8.onnx", "winml_cifar_cnn.onnx", "winml_squeezenet_fp16.onnx"])
def test_real_files_that_are_grey_old_or_half_precision(onward, shared, name):
    write_photos(count=3)
    onward("train", shared(f"onnx/{name}"), "photos --classes 2 --epochs 1 --lr 1e-5 --out run")
    assert_answers_photos(onward, 1e-2)


@pytest.mark.parametrize(
    ("flags", "output"),
    [("--label label", "label"), ("--label time", "value"), ("--label p --label q", "probabilities")],
)
def test_raw_columns(onward, flags, output):
    generator = np.random.default_rng(0)
    age, town = generator.normal(40, 9, 60).round(1), generator.choice(["Oslo", "Bern", "São Paulo"], 60)
    age[3] = np.nan
    columns = {
        "age": age,
        "x": town,
        "label": np.where(age > 40, "old", "young"),
        "time": 1.7e9 + np.arange(60),
    }
    columns |= {"p": (age > 35) * 1, "q": (town == "Oslo") * 1}
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    unused = " ".join(
        f"--drop {name}" for name in ("label", "time", "p", "q") if f"--label {name}" not in flags
    )
    onward("train mlp rows.csv --fill-missing --out run", flags, unused)
    (found,) = standalone(onward).run([output], {"age": age.astype(np.float32), "x": np.char.lower(town)})
    answers = table(onward("predict run rows.csv").out)
    if output == "label":
        assert found.tolist() == [row["label"] for row in answers]
    else:
        expected = [[float(cell) for key, cell in row.items() if key != "row"] for row in answers]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_file_that_has_not_stored_its_data_is_refused(refusal):
    write_backbone()
    assert "takes a trained run" in refusal("export backbone.onnx --standalone")
