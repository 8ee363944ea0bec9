import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import onward as library
from onward import models
from onward.cli import main
from onward.cli.jobs.inference import grid
from onward.data import DataInfo, Vocabulary, load_dataset
from onward.tasks.answers import Table, write_csv
from onward.training.display import plain_console
from tests.cli.results import metrics, table

NAMES = ("=cmd()", "[bold]good")


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    info = DataInfo("text", (6,), 2, NAMES, vocabulary=Vocabulary(("good", "bad", "film"), 6))
    path, model = tmp_path_factory.mktemp("text") / "model.onnx", models.build("lstm", info)
    library.export(model, path, example=np.ones((2, 6), np.int64), metadata={"onward.data": info.to_json()})
    return path, lambda texts: [NAMES[i] for i in model(info.vocabulary.encode(texts)).argmax(1)]


def test_answers_agree_with_eval_in_every_format(onward, digits_run):
    truth, accuracy = load_dataset("digits").val.target, metrics(digits_run)[-1]["val_accuracy"]
    printed = onward("predict", digits_run, "digits").out
    labels = [int(row["label"]) for row in table(printed)]
    assert (labels == truth).mean() == accuracy
    assert f"accuracy {accuracy:.2%} on 360 held-out rows" in onward("eval", digits_run, "digits").out
    for name in ("a.csv", "a.jsonl", "a.npy"):
        onward("predict", digits_run, "digits --bs 100 --out", name)
    assert [int(row["label"]) for row in table(Path("a.csv").read_text())] == labels
    assert [int(json.loads(line)["label"]) for line in Path("a.jsonl").read_text().splitlines()] == labels
    scores = np.exp(np.load("a.npy"))
    expected = scores.max(1) / scores.sum(1)
    np.testing.assert_allclose([float(row["probability"]) for row in table(printed)], expected, atol=1e-4)


def test_eval_trusts_the_model_over_guesses_from_the_file(onward, digits_run):
    """Flat integers would not be taken for images, nor three floats for labels."""
    rows = load_dataset("digits").val.take(range(3))
    pixels = (rows.inputs["x"] * 255).round().astype(np.uint8)
    np.savez("clean.npz", x=pixels, y=rows.target)
    np.savez("odd.npz", x=pixels.reshape(3, 64).astype(np.int32), y=rows.target.astype(float))
    assert onward("eval", digits_run, "odd.npz").out == onward("eval", digits_run, "clean.npz").out


def test_regression_answers_with_numbers(onward):
    x = np.random.default_rng(0).normal(size=(8, 3))
    np.savez("rows.npz", x=x, y=x[:, :2])
    np.save("new.npy", x[:2])
    onward("train mlp rows.npz --epochs 1 --out run")
    found = [
        [float(row["output_0"]), float(row["output_1"])] for row in table(onward("predict run new.npy").out)
    ]
    np.testing.assert_allclose(found, library.load("run/model.onnx")(x[:2]), atol=1e-6)


def test_an_unknown_kind_of_answers_is_refused_before_the_data_is_read(refusal, digits_run):
    message = refusal("predict", digits_run, "missing.npz --out answers.xlsx")
    assert "answers.xlsx. End its name in .csv, .jsonl or .npy." in message


def test_a_binary_model_answers_with_a_label(onward):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez("rows.npz", x=x, y=x[:, 0] > 0)
    onward("train mlp rows.npz --loss bce --lr 0.1 --val rows.npz --out run")
    labels = [int(row["label"]) for row in table(onward("predict run rows.npz").out)]
    assert (labels == (x[:, 0] > 0)).mean() == metrics("run")[-1]["val_accuracy"] > 0.8


def test_raw_text_comes_from_an_argument_a_file_or_a_pipe(onward, refusal, text_model, monkeypatch):
    (path, classify), texts = text_model, ["A good film, 9/10.", '=HYPERLINK("bad")', "-1+1", "café, bad"]
    Path("reviews.txt").write_text("\r\n".join(texts), "utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode())))
    rows = table(onward("predict", path, "reviews.txt").out)
    assert [row["label"].removeprefix("'") for row in rows] == classify(texts)
    assert [row["text"] for row in rows] == [texts[0], f"'{texts[1]}", "'-1+1", texts[3]]
    assert table(onward("predict", path, "-").out) == rows
    assert [row["text"] for row in table(onward("predict", path, texts[:1]).out)] == texts[:1]
    Path("cyrillic.txt").write_text("Отлично", "cp1251")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("cyrillic.txt").read_bytes())))
    for name in ("cyrillic.txt", "-"):
        assert table(onward("predict", path, name, "--encoding cp1251").out)[0]["text"] == "Отлично"
    assert "missing.txt: Cannot read" in refusal("predict", path, "missing.txt")
    assert "trained on text" in refusal("eval", path, "digits")


def test_text_that_the_locale_lacks_is_spelled_out(text_model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(text_model[0]), "good café"])
    assert rb"good caf\xe9" in sys.stdout.buffer.getvalue()


def test_users_text_is_neither_a_formula_nor_markup(capsys):
    file = io.StringIO()
    write_csv(Table(["a", "b", "c", "d"], iter([[NAMES[0], " @x", "-1", -2.5]])), file)
    assert file.getvalue().splitlines()[1] == "'=cmd(),' @x,-1,-2.5"
    plain_console().print(grid(["label"], [["[/bold] :smile: \x1b[2J"]]))
    assert r"[/bold] :smile: \x1b[2J" in capsys.readouterr().out
