"""A column of dates is known as such: it is neither categories, nor text, nor a measure."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from onward.data import load_dataset
from onward.data.load import read
from onward.data.request import Needs, Request
from onward.errors import DataError, OnwardWarning
from tests.data.formats import csv_text, parquet, write

DAYS = [datetime(2023, 12, 1, 9, 5, tzinfo=UTC) + timedelta(days=9 * day) for day in range(12)] * 2
REST = {"size": list(range(24)), "y": ["p", "q"] * 12}
FORMATS = [
    "%Y-%m-%d",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y-%m-%d %H:%M:%S+01:00",
    "%Y/%m/%d",
    "%Y%m%dT%H%M%S",
    "%Y-%m",
    "%d.%m.%Y",
    "%d.%m.%y %H:%M",
    "%-m/%-d/%Y",
    "%-d/%-m/%y %-I:%M %p",
    "%d-%b-%y",
    "%d%b%Y",
    "%b-%y",
    "%B %Y",
    "%B %-d, %Y",
    "%-d. März %Y",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S UTC %Y",
    "%A, %B %d, %Y at %I:%M:%S %p +0100",
    "%Y_%m_%d",
    "%Y:%m:%d %H:%M:%S",
    "%Y-%m-%d_%H-%M-%S",
    "%Y. %m. %d.",
    "%d.%m.%Y %H.%M",
    "%d/%b/%Y:%H:%M:%S +0000",
]
FILES = {
    **{form: ("a.csv", csv_text({"when": [day.strftime(form) for day in DAYS]} | REST)) for form in FORMATS},
    "gaps": ("a.csv", csv_text({"when": ["unknown", "", *(day.date() for day in DAYS[2:])]} | REST)),
    **{
        str(kind): ("a.parquet", parquet({"when": pa.array(DAYS).cast(kind)} | REST))
        for kind in (pa.date32(), pa.timestamp("ns"), pa.timestamp("ms", "Europe/Berlin"))
    },
}


@pytest.mark.parametrize("form", FILES)
def test_dates_are_left_out_with_a_warning(tmp_path, form):
    name, content = FILES[form]
    path = write(tmp_path, {name: content}) / name
    with pytest.warns(OnwardWarning, match="'when' holds dates or times, and is left out"):
        assert [column.name for column in load_dataset(path).info.table.columns] == ["size"]
    with pytest.raises(DataError, match=r"takes text, but no column holds any .*'when' are dates"):
        read(path, Request(model=Needs(text=True)))


def test_dates_are_categories_or_classes_only_on_request(tmp_path):
    path = write(tmp_path, dict([FILES["%d.%m.%Y"]])) / "a.csv"
    assert load_dataset(path, categorical="when").info.shape == (13,)
    assert load_dataset(path, label="when", categorical="when").info.classes == 12
    days = [f"{day:02}.12.2023" for day in range(1, 25)]
    path = write(tmp_path, {"b.csv": csv_text({"when": days} | REST)}) / "b.csv"
    with pytest.raises(DataError, match=r"Line 2, column 'when', holds '01\.12\.2023', a date"):
        load_dataset(path, label="when")


def test_a_few_dates_as_labels_are_classes_with_a_warning(tmp_path):
    path = write(tmp_path, {"a.csv": csv_text({"lot": ["2020-01", "2020-02"] * 12} | REST)}) / "a.csv"
    with pytest.warns(OnwardWarning, match="a date or a time.* each of the 2 values is a class"):
        assert load_dataset(path, label="lot").info.class_names == ("2020-01", "2020-02")


def test_times_of_day_that_do_not_come_again_are_left_out(tmp_path):
    path = write(tmp_path, {"a.csv": csv_text({"at": [f"9:{minute:02}" for minute in range(24)]} | REST)})
    with pytest.warns(OnwardWarning, match="'at' holds dates or times"):
        assert load_dataset(path / "a.csv").info.shape == (1,)


@pytest.mark.parametrize(
    "texts",
    [
        *(["jan", "feb", "may"], ["18-24", "25-34", "35-44"], ["4:3", "16:9", "1:1"], ["v1.2.10", "v1.3.11"]),
        *(["Market 1", "Market 2"], ["Junior 1", "Junior 2"], ["Decile 1", "Decile 10"]),
        *(["06:00", "14:00", "22:00"], ["1:10", "1:20", "1:50"]),
    ],
)
def test_what_only_resembles_dates_stays_categories(tmp_path, texts):
    path = write(tmp_path, {"a.csv": csv_text({"a": (texts * 12)[:24]} | REST)}) / "a.csv"
    assert load_dataset(path).info.table.columns[0].categories == tuple(sorted(texts))
