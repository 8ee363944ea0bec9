"""An option that a form of data does not read gets a warning, and one that it reads gets none."""

import warnings

import numpy as np
import pytest

from onward.data import Vocabulary, load_dataset
from tests.data.formats import IMAGES, PLANTS, csv_text, everything, npy, npz, parquet, picture, write

WORDS = Vocabulary(("good",), 4)
X, Y = np.eye(4), np.array([0, 1, 0, 1])
OPTIONS = {
    "data_dir": ("elsewhere", "--data-dir"),
    "augment": (True, "--augment"),
    "vocabulary": (WORDS, "`vocabulary`"),
    "max_length": (8, "--max-length"),
    "image_size": (5, "`image_size`"),
    "text": ("soil type", "--text"),
    "drop": ("soil type", "--drop"),
    "categorical": ("height", "--categorical"),
    "fill_missing": (True, "--fill-missing"),
    "standardize": (False, "--no-standardize"),
    "decimal": (".", "--decimal"),
    "encoding": ("utf-8", "--encoding"),
    "targets": ("labels", "`targets`"),
    "ignored": (-1, "`ignored`"),
}
LABELS = {"targets", "ignored"}
READ = {
    "digits": set(),
    "photos": {*LABELS, "image_size", "augment"},
    "a.npz": LABELS,
    "a.csv": {*LABELS, "text", "drop", "categorical", "fill_missing", "standardize", "decimal", "encoding"},
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {f"photos/{name}/1.png": picture(IMAGES[0]) for name in "ab"})
    write(tmp_path, {"a.npz": npz(x=X, y=Y), "a.csv": csv_text(PLANTS).replace("Kind", "y")})


def told(source, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = load_dataset(source, **options)
    return data, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("source", READ)
def test_every_option_on_every_form(source):
    assert told(source)[1] == []
    for name, (value, shown) in OPTIONS.items():
        expected = [] if name in READ[source] else [f"{shown} has no effect with {source}."]
        assert told(source, **{name: value})[1] == expected


def test_options_that_a_stored_preparation_overrules():
    like = load_dataset("a.csv", categorical="soil type").info
    assert told("a.csv", like=like, categorical="soil type", standardize=True)[1] == []
    options = {"drop": "HEIGHT", "categorical": "1", "text": "soil type", "standardize": False}
    flags = [message.split(" has no")[0] for message in told("a.csv", like=like, **options)[1]]
    assert flags == [
        f"a.csv: --{flag}" for flag in ("text soil type", "categorical 1", "drop HEIGHT", "no-standardize")
    ]


def test_options_for_numbers_on_a_table_of_text():
    messages = told("a.csv", text="soil type", fill_missing=True, standardize=True)[1]
    assert [message.split()[1] for message in messages] == ["--standardize", "--fill-missing"]


def test_further_labels_of_arrays_are_named_and_are_no_inputs(tmp_path):
    write(tmp_path, {"b.npz": npz(x=X, a=Y, b=1 - Y), "x.npy": npy(X), "a.npy": npy(Y), "b.npy": npy(1 - Y)})
    for source, labels in (("b.npz", ["a", "b"]), ("x.npy", ["a.npy", "b.npy"])):
        data, messages = told(source, label=labels)
        assert messages == [f"{source}: Only the first --label is learnt, and not {labels[1]!r}."]
        assert (list(everything(data.train).inputs), data.train.target.tolist()) == (["x"], Y.tolist())
    assert list(everything(load_dataset("b.npz", label=["a", "b"], labelled=False).train).inputs) == ["x"]


def test_parquet_reads_the_decimal_mark(tmp_path):
    write(tmp_path, {"a.parquet": parquet({"a": ["1,500", "2,250"], "y": ["p", "q"]})})
    data = load_dataset("a.parquet", decimal=",", standardize=False)
    assert everything(data.train).inputs["x"].ravel().tolist() == [1.5, 2.25]


def test_parquet_has_no_encoding(tmp_path):
    write(tmp_path, {"a.parquet": parquet({"a": [1, 2], "y": ["p", "q"]})})
    assert told("a.parquet", encoding="cp1251")[1] == ["--encoding has no effect with a.parquet."]
