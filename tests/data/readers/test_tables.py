import json

import numpy as np
import pyarrow as pa
import pytest

from onward.data import DataInfo, load_dataset
from onward.data.readers.limits import MAX_COLUMNS
from onward.data.readers.tables import delimited
from onward.errors import DataError, OnwardWarning
from tests.data.formats import PLANTS, csv_text, everything, json_lines, parquet, records, write

CLEAN = csv_text()
SEMICOLONS = csv_text(delimiter=";")
HEIGHT = np.array(PLANTS["height"])
SOIL = [[1, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]
X = np.column_stack([(HEIGHT - HEIGHT.mean()) / HEIGHT.std(), SOIL]).astype(np.float32)
Y = [0, 1, 0, 2, 1, 0]
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
SAVED = {
    "clean.csv": CLEAN,
    "upper.CSV": CLEAN,
    "tabs.tsv": csv_text(delimiter="\t"),
    "bars.csv": csv_text(delimiter="|"),
    "decimal-commas.csv": SEMICOLONS.replace(".", ","),
    "thousands-points.csv": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands-commas.csv": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands-spaces.csv": CLEAN.replace("1234", "1\N{NO-BREAK SPACE}234").replace("-", "\N{MINUS SIGN}"),
    "excel-hint.csv": "sep=;\n" + SEMICOLONS,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.csv": csv_text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r").rstrip(),
    "blank-rows.csv": "\n" + CLEAN.replace("\n", "\n  \n") + ",,\n",
    "title.csv": "Plants, by kind\n,,\n# exported today\n" + CLEAN,
    "group-names.csv": "Measures,,Result\n" + CLEAN,
    "comment.csv": "".join([HEADER, *ROWS[:2], "# checked\n", *ROWS[2:]]),
    "names.csv": "".join([" HEIGHT ,Soil_Type ,kind\n", *ROWS]),
    "spaces.csv": CLEAN.replace(",", ", ").replace(",  red", ", red").replace("\n", " \n"),
    "quoted.csv": csv_text(quoting=1),
    "trailing-separator.csv": CLEAN.replace("\n", ",\n"),
    "pandas-index.csv": csv_text({"": range(6), **PLANTS}),
    "remarks.csv": csv_text(PLANTS | {"remarks": ["checked"] * 6}),
    "value-case.csv": CLEAN.replace("7.0,clay,fern", "7e0,Clay,Fern."),
    "lines.jsonl": json_lines(),
    "untidy.jsonl": "\ufeff" + json_lines().replace("1.5", '"1.5"').replace("\n", "\r\n\n"),
    "array.json": json.dumps(records(), indent=2),
    "columns.parquet": parquet(row_group_size=4),
    "dictionary.parquet": parquet(PLANTS | {"Kind": pa.array(PLANTS["Kind"]).dictionary_encode()}),
}

pytestmark = pytest.mark.filterwarnings("ignore::onward.errors.OnwardWarning")


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, name="set.csv", **options):
        content = csv_text(content) if isinstance(content, dict) else content
        return load_dataset(write(tmp_path, {name: content}) / name, **options)

    return save_and_load


def rows_of(data):
    return everything(data.train).inputs["x"]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(load, name):
    trained = DataInfo.from_json(load(CLEAN, label="kind").info.to_json())
    for data in (load(SAVED[name], name, label="kind"), load(SAVED[name], name, like=trained)):
        np.testing.assert_allclose(rows_of(data), X, rtol=1e-6, strict=True)
        assert (data.train.target.tolist(), data.info.class_names) == (Y, ("fern", "moss", "oak, red"))


def test_new_rows_are_prepared_as_the_training_rows_were(load):
    trained = load(CLEAN, label="kind").info
    with pytest.warns(OnwardWarning, match="Line 3, column 'soil type', holds 'peat'"):
        data = load(
            {"note": "ab", "soil type": ["sand", "peat"], "height": [2.25, 7]}, like=trained, labelled=False
        )
    np.testing.assert_allclose(rows_of(data), [X[1], [X[5, 0], 0, 0, 0]], rtol=1e-6)
    assert data.train.target is None


def test_chunks_change_nothing_even_where_they_end_inside_a_cell(load, monkeypatch):
    columns = PLANTS | {"Kind": [kind.replace(" ", "\n\n") for kind in PLANTS["Kind"]]}
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 1)
    data = load(columns, label="kind")
    np.testing.assert_allclose(rows_of(data), X, rtol=1e-6)
    assert data.train.target.tolist() == Y
    with pytest.raises(DataError, match="Line 9, column 'height'"):
        load(csv_text(columns).replace("7.0", ""), label="kind")


@pytest.mark.parametrize(
    ("labels", "names", "target"),
    [
        ([0, 1, 2, 0, 1, 2], None, [0, 1, 2, 0, 1, 2]),
        (["0.0", "1.0", "1", "0", "-100", "1e0"], None, [0, 1, 1, 0, -100, 1]),
        ([10, 9, -1, 10, 9, -1], ("-1", "9", "10"), [2, 1, 0, 2, 1, 0]),
        (["A", "a", "A", "b", "b", "a"], ("A", "a", "b"), [0, 1, 0, 2, 2, 1]),
        ([True, False] * 3, ("False", "True"), [1, 0] * 3),
    ],
)
def test_labels_keep_the_users_names(load, labels, names, target):
    data = load({"a": HEIGHT, "label": labels})
    assert (data.info.class_names, data.train.target.tolist()) == (names, target)


def test_numbers_to_learn_are_standardised(load):
    prices = np.array([100, 250, 175, 900, 320, 410])
    data = load({"a": HEIGHT, "price": prices}, label="price")
    (label,) = data.info.table.labels
    assert (data.info.classes, label.mean, label.std) == (
        None,
        pytest.approx(prices.mean()),
        pytest.approx(prices.std()),
    )
    np.testing.assert_allclose(data.train.target[:, 0] * label.std + label.mean, prices, rtol=1e-6)
    plain = load({"a": HEIGHT, "price": prices}, label="price", standardize=False)
    np.testing.assert_array_equal(np.hstack([rows_of(plain), plain.train.target]).T, [HEIGHT, prices])


def test_several_label_columns_are_values_or_one_hot(load):
    columns = {"a": HEIGHT, **dict(zip("pqr", np.eye(3, dtype=int)[Y].T, strict=True))}
    data = load(columns, label=["p", "q", "r"])
    assert (data.train.target.tolist(), data.info.class_names) == (Y, ("p", "q", "r"))
    assert load(columns, label=["p", "q"]).info.target_size == 2


def test_missing_numbers_are_filled_with_the_training_mean_on_request(load):
    trained = load({"a": [1, "", 5, "n/a"], "y": "pqpq"}, fill_missing=True, standardize=False)
    later = load({"a": ["NaN", 9], "b": "uv"}, like=trained.info, labelled=False)
    assert (rows_of(trained).ravel().tolist(), rows_of(later).ravel().tolist()) == ([1, 3, 5, 3], [3, 9])


def test_columns_that_cannot_teach_are_left_out_with_a_warning(load):
    rows = np.arange(30)
    columns = {"PassengerId": rows, "name": [f"n{row}" for row in rows], "void": [""] * 30, "zip": rows % 3}
    with pytest.warns(OnwardWarning) as caught:
        data = load(columns | {"leak": rows % 2, "y": rows % 2}, drop="leak", categorical="zip")
    assert [(column.name, column.width) for column in data.info.table.columns] == [("zip", 3)]
    assert [str(w.message).split("'")[1] for w in caught] == ["PassengerId", "name", "void"]


def test_a_file_without_a_header_has_numbered_columns(load):
    with pytest.warns(OnwardWarning, match="no header"):
        data = load("".join(ROWS), label="3")
    np.testing.assert_allclose(rows_of(data), X, rtol=1e-6)


@pytest.mark.parametrize(("name", "writer"), [("set.jsonl", json_lines), ("set.parquet", parquet)])
def test_lists_and_objects_become_columns(load, name, writer):
    content = writer({"v": [[1.5, 2.0], [3.0, 4.0]], "o": [{"k": 5}, {"k": 6}], "y": ["p", "q"]})
    data = load(content, name, standardize=False)
    assert [column.name for column in data.info.table.columns] == ["v[0]", "v[1]", "o.k"]
    assert rows_of(data).tolist() == [[1.5, 2, 5], [3, 4, 6]]


def test_a_text_column_gets_a_vocabulary(load):
    data = load('review\tlabel\n"Good" film\tyes\nbad film\tno\n', "set.tsv", text="review")
    assert (data.info.kind, data.info.vocabulary.words) == ("text", ("film", "bad", "good"))
    assert rows_of(data)[:, :3].tolist() == [[4, 2, 0], [3, 2, 0]]
    later = load("review\nbad play\n", like=data.info, labelled=False)
    assert rows_of(later)[:, :3].tolist() == [[3, 1, 0]]


def test_an_ambiguous_mark_is_asked_for(load):
    content = "a;y\n1.234;p\n2.500;q\n"
    with pytest.raises(DataError, match=r"Line 2 has the number '1\.234'.*--decimal"):
        load(content)
    assert [rows_of(load(content, decimal=mark, standardize=False))[1, 0] for mark in ".,"] == [2.5, 2500]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.25", ""), "Line 3, column 'height', is empty.*--fill-missing"),
        (CLEAN.replace("2.25", "2.25 cm"), "Line 3, column 'height', holds '2.25 cm'"),
        (CLEAN.replace("2.25", '"2,25"'), "Line 3, column 'height', holds '2,25'"),
        (CLEAN.replace("2.25", "1e300"), "Line 3.*float32"),
        (csv_text(PLANTS | {"height": [f"${height}" for height in HEIGHT]}), "Line 2.*a unit"),
        (csv_text(PLANTS | {"height": [1, 2, "(3.5)", "(4)", "(5)", "(6)"]}), "Line 4.*a sign"),
        (CLEAN.replace("sand,moss", "sand,", 1), "Line 3, column 'Kind', has no label"),
        (CLEAN.replace('"', ""), "Line 5 has 4 cells, but the table has 3"),
        (CLEAN.replace('red"', "red"), "Line 5 has a quotation mark"),
        (CLEAN.replace("Kind", "sort"), "no column 'kind'.*'height', 'soil type', 'sort'"),
        (CLEAN.replace("soil type", "height"), "several columns called 'height'"),
        (csv_text({"name": ["a", "b", "Total"], "n": [1, 2, 3], "kind": "pqp"}), "Line 4.*totals"),
        (CLEAN.encode("utf-16-le"), "NUL"),
        (b"PK\x03\x04", "Excel"),
    ],
)
def test_faults_name_the_file_and_the_place(load, content, message):
    with pytest.raises(DataError, match=rf"set\.csv: .*{message}"):
        load(content, label="kind")


def test_a_text_may_hold_more_commas_than_a_table_may_have_columns(load):
    data = load(f"text\tlabel\n{'a,' * MAX_COLUMNS}a\tp\nb\tq\n", "set.tsv", text="text")
    assert data.info.vocabulary.words == ("a", "b")


@pytest.mark.parametrize("last", ['"fern', '"fern" or moss', '"fern"",'])
def test_a_bad_quote_in_the_last_column_does_not_swallow_rows(load, last):
    with pytest.raises(DataError, match="Line 7 has a quotation mark"):
        load("".join([HEADER, *ROWS[:5], f"7.0,clay,{last}\n", *ROWS[:2]]), label="kind")


def test_ragged_rows_are_found_after_cells_of_several_lines(load):
    content = 'a,y\n1,"p\n\nq"\n# note\n2,r, ,""\n3,r\n'
    assert rows_of(load(content, standardize=False)).ravel().tolist() == [1, 2, 3]
    with pytest.raises(DataError, match="Line 8 has 3 cells"):
        load(content + '4,r,"x,"\n')


@pytest.mark.parametrize(("name", "saved"), [("lists.jsonl", json_lines), ("lists.parquet", parquet)])
def test_a_list_that_is_longer_than_any_in_the_first_rows_gets_one_warning(
    tmp_path, monkeypatch, name, saved
):
    monkeypatch.setattr("onward.data.readers.tables.json_lines.CHUNK_CHARACTERS", 256)
    columns = {"v": [[i, -i] for i in range(99)] + [[1, 2, 3]], "label": ["a", "b"] * 50}
    with pytest.warns(OnwardWarning, match=r"first rows lack 'v\[2\]'") as caught:
        data = load_dataset(write(tmp_path, {name: saved(columns)}) / name)
    assert (len(caught), data.info.shape) == (1, (2,))
