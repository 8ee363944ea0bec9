"""Codes that are written differently stay apart, even where they are the same number."""

import numpy as np
import pytest

from onward.data import DataInfo, load_dataset
from onward.data.schema import Column, Schema
from onward.errors import DataError, OnwardWarning
from tests.data.formats import csv_text, everything, json_lines, npz, parquet, picture, write

CODES = ["1.1", "1.10", "1.2", "01", "001"]
TABLES = {"a.csv": csv_text, "a.jsonl": json_lines, "a.parquet": parquet}

pytestmark = pytest.mark.filterwarnings("error::onward.errors.OnwardWarning")


@pytest.fixture
def load(tmp_path):
    def save_and_load(columns, name="a.csv", **options):
        return load_dataset(write(tmp_path, {name: TABLES[name](columns)}) / name, **options)

    return save_and_load


def labels_of(data):
    return [data.info.class_names[number] for number in data.train.target]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "codes", [CODES, ["1.0", "1.1", "1.10"], ["0", "1", "01"], ["00", "01"], ["1E3", "1000", "+1", "1"]]
)
def test_labels_and_categories_of_a_table(load, name, codes):
    columns = {"code": codes * 2, "y": codes * 2}
    data = load(columns, name, targets="labels", categorical="code")
    for each in (data, load(columns, name, like=DataInfo.from_json(data.info.to_json()))):
        assert (each.info.classes, labels_of(each)) == (len(codes), codes * 2)
        categories = np.array(each.info.table.columns[0].categories)
        assert categories[everything(each.train).inputs["x"].argmax(axis=1)].tolist() == codes * 2


def test_labels_with_leading_zeros_are_classes_without_being_told(load):
    assert labels_of(load({"a": range(10), "y": CODES * 2})) == CODES * 2


def test_folders_and_arrays(tmp_path):
    files = {f"set/{code}/a.png": picture(np.full((4, 4), n, np.uint8)) for n, code in enumerate(CODES)}
    write(tmp_path, files | {"a.npz": npz(x=np.eye(5), y=np.array(CODES))})
    images = load_dataset(tmp_path / "set")
    shades = (everything(images.train).inputs["x"][:, 0, 0, 0] * 255).round()
    assert labels_of(images) == [CODES[int(shade)] for shade in shades]
    assert labels_of(load_dataset(tmp_path / "a.npz")) == CODES


def test_what_is_merged_is_told(load):
    with pytest.warns(OnwardWarning, match=r"label '1\.0' is read as '1'"):
        assert load({"a": range(4), "y": ["0", "1", "1", "1.0"]}).train.target.tolist() == [0, 1, 1, 1]
    with pytest.warns(OnwardWarning, match=r"'1', '1\.0' are read as one category"):
        load({"a": ["1", "1.0", "2", "2"], "y": "pqpq"}, categorical="a")
    with pytest.warns(OnwardWarning, match=r"'1\.1', '1\.10' are read as the same number.*--categorical"):
        load({"a": CODES, "y": "pqpqp"})


def test_a_model_that_has_merged_codes_reads_its_data_as_before(load):
    schema = Schema((Column("a", "category", categories=("001", "1.1", "1.2")),), (Column("y", "category"),))
    like = DataInfo("array", (3,), 3, ("001", "1.1", "1.2"), table=schema)
    with pytest.warns(OnwardWarning, match=r"does not know '1\.10', and reads it as '1\.1'"):
        rows = everything(load({"a": CODES, "y": CODES}, like=like).train)
    assert rows.target.tolist() == rows.inputs["x"].argmax(axis=1).tolist() == [1, 1, 2, 0, 0]


def test_a_code_between_two_known_ones_is_not_guessed(load):
    like = load({"a": range(10), "y": CODES * 2}).info
    with pytest.raises(DataError, match="the label '1', which is not among"):
        load({"a": [1], "y": ["1"]}, like=like)
