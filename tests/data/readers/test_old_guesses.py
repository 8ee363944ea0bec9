"""A run that began with the old guesses resumes only if its data is read by them."""

import pytest

from onward.data.load import read
from onward.data.request import Request
from tests.data.formats import csv_text, write

CODES = ["1.1", "1.10", "1.2", "01", "001", "10"]
COLUMNS = {"day": [f"2024-01-0{day}" for day in "123123"], "code": CODES, "p": "011010", "q": "110010"}

pytestmark = pytest.mark.filterwarnings("ignore::onward.errors.OnwardWarning")


def test_dates_are_categories_codes_merge_and_several_labels_are_values(tmp_path):
    path = write(tmp_path, {"a.csv": csv_text(COLUMNS)}) / "a.csv"
    info = read(path, Request(label=["p", "q"], categorical=["code"], old_guesses=True)).info
    days, codes = info.table.columns
    assert (days.width, codes.categories, info.multi_label) == (3, ("001", "1.1", "1.2", "10"), False)
    data = read(path, Request(label=["code"], targets="labels", old_guesses=True))
    assert data.info.class_names == ("001", "1.1", "1.2", "10")
    assert data.train.target.tolist() == [1, 1, 2, 0, 0, 3]
