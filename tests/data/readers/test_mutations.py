"""Whatever happens to a file, reading it gives rows or an OnwardError."""

import faulthandler
import json
import os
import random

import numpy as np
import pytest

from onward.data import DataInfo, load_dataset
from onward.errors import OnwardError
from tests.data import formats
from tests.data.formats import IMAGES, LABELS, PLANTS, csv_text, everything, picture, write

ROUNDS = int(os.environ.get("ONWARD_MUTATIONS", "60"))
TABLE = {"label": "kind"}
WORDS = np.array(PLANTS["Kind"])
PICTURES = {
    "png": "PNG",
    "jpg": "JPEG",
    "gif": "GIF",
    "bmp": "BMP",
    "tif": "TIFF",
    "webp": "WEBP",
    "ppm": "PPM",
}
FILES = {
    "set.csv": (csv_text(), TABLE),
    "german.csv": (csv_text(delimiter=";").replace(".", ",").encode("utf-16"), TABLE),
    "text.tsv": (csv_text(delimiter="\t"), TABLE | {"text": "soil type"}),
    "set.jsonl": (formats.json_lines(PLANTS | {"v": [[1, {"a": 2}]] * 6}), TABLE),
    "set.json": (json.dumps(formats.records()), TABLE),
    "set.parquet": (formats.parquet(PLANTS | {"v": [[1, 2]] * 6}, compression="none"), TABLE),
    "stored.npz": (formats.npz(x=IMAGES[:, :4, :4], y=WORDS), {}),
    "packed.npz": (formats.npz(np.savez_compressed, x=IMAGES[:, 0], y=LABELS), {}),
    "words.npy": (formats.npy(WORDS), {}),
    "tokenizer.json": (formats.tokenizer_json(), TABLE),
    **{f"a.{end}": (picture(IMAGES[0, :9, :9], kind), {"labelled": False}) for end, kind in PICTURES.items()},
}
PIECES = [
    b'"',
    b",",
    b";",
    b"\n",
    b"\0",
    b"\xff\xff\xff\x7f",
    b"-",
    b"nan",
    b"1e999",
    b"[",
    b"{",
    b"null",
    b"9" * 30,
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def a_hang_ends_the_run(capfd):
    with capfd.disabled():
        faulthandler.dump_traceback_later(600, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def mutations(content, seed):
    draw = random.Random(seed)
    whole = content.encode() if isinstance(content, str) else content
    for _ in range(ROUNDS):
        changed = bytearray(whole)
        for _ in range(draw.choice([1, 1, 2, 5])):
            start = draw.randrange(len(changed) + 1)
            piece = draw.choice(
                [draw.randbytes(1), draw.choice(PIECES), whole[draw.randrange(len(whole)) :][:20], b""]
            )
            changed[start : start + draw.choice([len(piece), len(piece), 0, 7, len(whole)])] = piece
        yield bytes(changed)


def is_read(path, **options):
    try:
        data = load_dataset(path, **options)
    except OnwardError as error:
        assert str(path.parent) in str(error)
        return False
    assert all(np.isfinite(rows).all() for rows in everything(data.train).inputs.values())
    assert DataInfo.from_json(data.info.to_json()) == data.info
    return True


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_is_read_or_refused(tmp_path, name):
    content, options = FILES[name]
    path = write(tmp_path, {name: content}) / name
    if name == "words.npy":
        path, options = write(tmp_path, {"x.npy": formats.npy(IMAGES)}) / "x.npy", {"label": path}
    elif name == "tokenizer.json":
        path, options = write(tmp_path, {"set.csv": csv_text()}) / "set.csv", options | {"tokenizer": path}
    trained, outcomes = load_dataset(path, **options).info, []
    for number, mutated in enumerate(mutations(content, name)):
        write(tmp_path, {name: mutated})
        outcomes.append(is_read(path, like=trained if number % 2 else None, **options))
    assert not all(outcomes)


@pytest.mark.parametrize("options", [TABLE, TABLE | {"text": "soil type"}], ids=["numbers", "text"])
def test_a_mutated_description_is_used_or_refused(tmp_path, options):
    path = write(tmp_path, {"set.csv": csv_text()}) / "set.csv"
    stored, draw, outcomes = load_dataset(path, **options).info.to_json(), random.Random(0), set()
    for _ in range(2 * ROUNDS):
        fields = json.loads(stored)
        holder = draw.choice(
            [fields, fields["table"], *fields["table"]["columns"], *fields["table"]["labels"]]
        )
        holder[draw.choice(list(holder))] = draw.choice(
            [None, 0, -1, 1e99, "", "text", "string", [], [7], {}]
        )
        try:
            everything(load_dataset(path, like=DataInfo.from_json(json.dumps(fields))).train)
            outcomes.add("used")
        except OnwardError:
            outcomes.add("refused")
    assert outcomes == {"used", "refused"}
