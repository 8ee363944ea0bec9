"""A run that is loaded in Python gets its data as the commands give it."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onward as library
from onward.data import DataInfo, Samples, load_dataset
from onward.errors import OnwardWarning
from tests.cli.results import table, weights
from tests.cli.test_own_data import model_file
from tests.data.formats import csv_text, everything, npz, picture, write

HERE = Path()
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (12, 6, 6, 3), np.uint8)
PHOTOS = {f"photos/{'ab'[n % 2]}/{n}.png": picture(image) for n, image in enumerate(IMAGES)}
HEAD = "{flat = Flatten(v)  scores = MatMul(flat, w)}"
POOLED = "{most = GlobalMaxPool(v)  flat = Flatten(most)  scores = MatMul(flat, w)}"
FLAGS = "--lr 0.01 --epochs 1 --target portable"


def network(row, body=HEAD, width=108):
    return model_file(
        f"m (float[n, {row}] v) => (float[n, 2] scores) {body}", w=RANDOM.normal(size=(width, 2))
    )


def opened(run, source, loss="cross_entropy"):
    stored = {entry.key: entry.value for entry in onnx.load(f"{run}/model.onnx").metadata_props}
    optimizer = library.optim.SGD(lr=0.01, momentum=0.9, weight_decay=1e-5)
    trainer = library.Trainer(library.load(f"{run}/model.onnx"), loss, optimizer, target="portable")
    return trainer, load_dataset(source, like=DataInfo.from_json(stored["onward.data"]))


def loss_of(onward, model, source):
    return pytest.approx(
        json.loads(onward("eval", model, source, "--json --target portable").out)["loss"], 1e-5
    )


@pytest.mark.parametrize(
    ("model", "source", "flags"),
    [
        (network("3, 6, 6"), "photos", "--mean 0.5,0.4,0.3 --std 0.2"),
        (network("4, 4, 3", width=48), "a.npz", "--std 1/255"),
        (network("3, h, w", POOLED, 3), "a.npz", "--image-size 3"),
        (network("108"), "flat.npz", "--mean 100 --std 50"),
    ],
    ids=["normalised", "layout", "size", "features"],
)
def test_evaluate_and_fit_agree_with_the_commands(onward, model, source, flags):
    labels = np.arange(12) % 2
    write(HERE, PHOTOS | {"m.onnx": model, "a.npz": npz(x=IMAGES, y=labels)})
    write(HERE, {"flat.npz": npz(x=np.float32(IMAGES).reshape(12, -1), y=labels)})
    onward("train m.onnx", source, flags, FLAGS, "--out run")
    trainer, data = opened("run", source)
    assert trainer.evaluate(data).loss == trainer.evaluate(data.train).loss == loss_of(onward, "run", source)

    onward("train run", source, FLAGS, "--no-augment --out by_command")
    trainer.fit(data, 1, out="in_python", verbose=False)
    for name, array in weights("by_command").items():
        np.testing.assert_allclose(weights("in_python")[name], array, rtol=1e-5)
    library.export(trainer.model, "exported.onnx")
    for later in ("in_python", "exported.onnx"):
        assert trainer.evaluate(data).loss == loss_of(onward, later, source)


def test_arrays_reach_the_file_as_they_are(onward):
    write(HERE, PHOTOS | {"m.onnx": network("3, 6, 6")})
    onward("train m.onnx photos --mean 0.5 --std 0.25", FLAGS, "--out run")
    trainer, data = opened("run", "photos")
    rows = everything(data.train)
    x = (rows.inputs["x"] - 0.5) / 0.25
    for own in ((x, rows.target), Samples(x, rows.target), [(x, rows.target)]):
        assert trainer.evaluate(own).loss == loss_of(onward, "run", "photos")
    np.testing.assert_allclose(trainer.model(x), x.reshape(12, -1) @ weights("run")["w"], atol=1e-4)


def test_held_out_rows_are_scored_until_they_are_trained_on(onward):
    write(HERE, PHOTOS)
    onward("train mlp photos --val-split 0.25", FLAGS, "--out run")
    trainer, data = opened("run", "photos")
    with pytest.warns(OnwardWarning, match="only the other 3 are scored"):
        assert trainer.evaluate(data).loss == loss_of(onward, "run", "photos")
    trainer.fit(data, 1, verbose=False)
    assert trainer.evaluate(data).loss == trainer.evaluate(data.train).loss


def test_a_table_that_is_read_without_like_gets_a_warning(onward):
    write(HERE, {"a.csv": "a,y\n1,p\n2,q\n", "b.csv": "a,y\n5,p\n9,q\n"})
    onward("train mlp a.csv", FLAGS, "--out run")
    trainer, data = opened("run", "b.csv")
    with warnings.catch_warnings(action="error"):
        trainer.evaluate(data)
    with pytest.warns(OnwardWarning, match="as `like`"):
        trainer.evaluate(load_dataset("b.csv"))


def test_a_multi_label_model_from_python_answers_with_probabilities(onward):
    write(HERE, {"a.csv": csv_text({"a": [1, 2, 3], "p": [1, 1, 0], "q": [0, 1, 0]})})
    data, model = load_dataset("a.csv", label=["p", "q"]), library.nn.Linear(1, 2)
    library.Trainer(model, "bce", library.optim.SGD()).fit(data, 1, out="run", verbose=False)
    answers = np.float64([[row["p"], row["q"]] for row in table(onward("predict run a.csv").out)])
    np.testing.assert_allclose(answers, 1 / (1 + np.exp(-model(everything(data.train).inputs["x"]))), 1e-5)
