"""After --val-split, `eval` scores the rows that were held out, and no row that was trained on."""

import json
from pathlib import Path

import numpy as np
import pytest

from onward.data import load_dataset
from onward.errors import OnwardWarning
from onward.training.preparation.splits import hold_out
from tests.cli.results import metrics, table
from tests.data.formats import csv_text, everything, json_lines, npz, parquet, picture, write

HERE = Path()


def drawn(seed, rows=100):
    random = np.random.default_rng(seed)
    size, soil = random.normal(5, 2, rows).round(3), random.choice(["clay", "sand"], rows)
    return {"size": size, "soil": soil, "y": np.sort(np.arange(rows) % 2)}


ROWS = drawn(0)


def picked(rows):
    return {name: cells[rows] for name, cells in ROWS.items()}


@pytest.fixture(scope="module")
def run(onward, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("split"), {"a.csv": csv_text(ROWS)})
    onward("train mlp", folder / "a.csv", "--val-split 0.2 --epochs 2 --out", folder / "run")
    return folder / "run"


def assert_scores_held_out(onward, run, name, rows, rel=1e-5):
    score = json.loads(onward("eval", run, name, "--json").out)
    assert (score["rows"], score["loss"]) == (rows, pytest.approx(metrics(run)[-1]["val_loss"], rel=rel))


COPIES = {
    "moved.csv": csv_text(ROWS),
    "german.csv": csv_text(dict(reversed(ROWS.items())), delimiter=";").replace(".", ","),
    "lines.jsonl": json_lines({name: cells.tolist() for name, cells in ROWS.items()}),
    "float32.parquet": parquet(ROWS | {"size": np.float32(ROWS["size"])}),
    "sorted.csv": csv_text(picked(ROWS["size"].argsort())),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_the_table(onward, run, name):
    write(HERE, {name: COPIES[name]})
    assert_scores_held_out(onward, run, name, 20)


@pytest.mark.parametrize("data", ["", "--data moved.csv", "--data other.csv"])
def test_an_export_keeps_them(onward, run, data):
    write(HERE, COPIES | {"other.csv": csv_text(drawn(1))})
    assert not onward("export", run, "--out copy.onnx", data).err
    assert json.loads(onward("eval copy.onnx moved.csv --json").out)["rows"] == 20


def test_eval_says_so_and_predict_answers_every_row(onward, run):
    write(HERE, COPIES)
    assert "on 20 held-out rows, without the 80 that" in onward("eval", run, "moved.csv").out
    assert "on 5 held-out rows" in onward("eval", run, "moved.csv --limit 5").out
    assert len(table(onward("predict", run, "moved.csv").out)) == 100


def test_other_data_is_scored_whole(onward, run):
    longer = {name: [*cells, *drawn(1, 7)[name]] for name, cells in ROWS.items()}
    write(HERE, {"b.csv": csv_text(drawn(1)), "c.csv": csv_text(picked(slice(3, None)))})
    write(HERE, {"d.csv": csv_text(longer)})
    other, part = onward("eval", run, "b.csv"), onward("eval", run, "c.csv")
    assert other.out.endswith("on 100 rows\n") and not other.err
    assert part.out.endswith("on 97 rows\n") and "most of the rows that the model was trained on" in part.err
    assert "on 27 held-out rows" in onward("eval", run, "d.csv").out


def test_arrays_text_and_images(onward):
    random = np.random.default_rng(0)
    images = (random.integers(0, 240, (20, 1, 1, 1)) + np.arange(8)[:, None, None] + np.zeros((8, 3))).astype(
        "u1"
    )
    for folder, form in (("png", "PNG"), ("jpeg", "JPEG")):
        write(
            HERE, {f"{folder}/{n % 2}/{n}.{folder}": picture(image, form) for n, image in enumerate(images)}
        )
    texts = {"text": [" ".join(random.choice(list("abcdef"), 5)) for _ in range(20)], "y": [0, 1] * 10}
    write(HERE, {"a.npz": npz(x=images[:, :, 0, 0] / 99, y=random.normal(size=20)), "a.csv": csv_text(texts)})
    for number, (model, name) in enumerate([("mlp", "a.npz"), ("lstm", "a.csv"), ("mlp", "png")]):
        onward(f"train {model} {name} --val-split 0.25 --epochs 1 --target portable --out run{number}")
        assert_scores_held_out(onward, f"run{number}", name, 5)
    assert_scores_held_out(onward, "run2", "jpeg", 5, rel=0.05)

    onward("train run2 png --epochs 1 --target portable --out all")
    assert onward("eval all png").out.endswith("on 20 rows\n")


def test_a_second_split_holds_out_the_rows_of_the_first():
    write(HERE, COPIES)
    first = hold_out(load_dataset("moved.csv"), 0.2)
    again = load_dataset("sorted.csv", like=first.info)
    held = [sorted(everything(d.val).inputs["x"].tolist()) for d in (first, hold_out(again, 0.2, first.info))]
    assert held[0] == held[1]
    with pytest.warns(OnwardWarning, match="trained on 10 of the 30 held-out rows"):
        hold_out(again, 0.3, first.info)
