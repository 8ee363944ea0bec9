"""Several labels of yes or no train with binary cross-entropy, and are answered with probabilities."""

import json
from pathlib import Path

import numpy as np
import pytest

from onward.data import load_dataset
from tests.cli.results import table
from tests.data.formats import csv_text, npz, parquet, write

HERE = Path()
X = np.random.default_rng(0).choice([-1.0, 1.0], (64, 3))
Y = (X > 0).astype(int)
NAMES = ["red", "round", "ripe"]
FLAGS = "--label red --label round --label ripe"


def columns(words, rows=slice(None)):
    cells = [*X[rows].T, *np.array(words)[Y[rows]].T]
    return dict(zip([*"abc", *NAMES], cells, strict=True))


def assert_answers(result, names):
    answers = np.float64([[row[name] for name in names] for row in table(result.out)])
    assert answers.min() >= 0 and answers.max() <= 1
    np.testing.assert_allclose(answers, Y, atol=0.1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", csv_text(columns([0, 1]))),
        ("a.csv", csv_text(columns(["no", "Yes"]))),
        ("a.parquet", parquet(columns([False, True]))),
    ],
    ids=["numbers", "words", "booleans"],
)
def test_columns_of_yes_and_no(onward, name, content):
    write(HERE, {name: content, "single.csv": csv_text(columns(["FALSE", "TRUE"], Y.sum(axis=1) == 1))})
    assert "binary_cross_entropy" in onward("train mlp", name, FLAGS, "--epochs 20 --out run").out
    assert_answers(onward("predict run", name), NAMES)
    assert json.loads(onward("eval run single.csv --json").out)["accuracy"] == 1


@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_a_matrix_of_zeros_and_ones(onward, dtype):
    write(HERE, {"a.npz": npz(x=X, y=Y.astype(dtype))})
    onward("train mlp a.npz --optimizer adam --lr 0.01 --epochs 20 --out run")
    assert_answers(onward("predict run a.npz"), ["output_0", "output_1", "output_2"])


def test_rows_that_are_one_hot_by_chance_stay_multi_label():
    single = Y.sum(axis=1) == 1
    write(HERE, {"a.csv": csv_text(columns([0, 1])), "b.csv": csv_text(columns([0, 1], single))})
    write(HERE, {"a.npz": npz(x=X, y=Y), "b.npz": npz(x=X[single], y=Y[single])})
    for suffix, label in ((".csv", NAMES), (".npz", ())):
        like = load_dataset(f"a{suffix}", label=label).info
        np.testing.assert_array_equal(load_dataset(f"b{suffix}", like=like).train.target, Y[single])


def test_two_classes_for_each_token_stay_classes():
    write(HERE, {"a.npz": npz(x=Y + 5, y=Y)})
    info = load_dataset("a.npz").info
    assert (info.classes, info.multi_label) == (2, False)


def test_a_loss_that_is_named_wins(onward):
    write(HERE, {"a.csv": csv_text(columns([0, 1]))})
    assert "mse, Adam" in onward("train mlp a.csv", FLAGS, "--loss mse --epochs 1").out
