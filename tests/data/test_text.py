import numpy as np
import pytest

from onward.data import Vocabulary, load_dataset, read_texts
from onward.data.text import decode_text
from onward.data.vocabulary import tokenize
from onward.errors import DataError, OnwardWarning


def test_tokens_keep_what_carries_sentiment():
    text = "It ISN\u2019T 'good'...<br /><br />Cafe\u0301? 3/10!"
    assert tokenize(text) == ["it", "isn't", "good", "café", "?", "3/10", "!"]


def test_the_commonest_words_get_ids_after_padding_and_unknown():
    vocabulary = Vocabulary.build(["c b b", "d a b"], words=3, length=4)
    assert (vocabulary.words, len(vocabulary)) == (("b", "a", "c"), 5)
    expected = np.array([[3, 1, 2, 0], [1, 0, 0, 0]], np.int64)
    np.testing.assert_array_equal(vocabulary.encode(["A d b", "..."]), expected, strict=True)
    assert vocabulary.encode("a b").tolist() == [[3, 2, 0, 0]]


def test_a_long_text_keeps_its_opening_and_its_end():
    vocabulary = Vocabulary(tuple("abcdefghijkl"), length=8)
    (ids,) = vocabulary.encode([" ".join("abcdefghijkl")])
    assert "".join(vocabulary.words[index - 2] for index in ids) == "abghijkl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_texts_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(newline.join(["café ", "", "one\u2028text", ""]).encode(encoding))
    assert read_texts(tmp_path / "a.txt") == ["café", "one\u2028text"]


def test_windows_1252_is_read_with_a_warning(tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.warns(OnwardWarning, match="Windows-1252"):
        assert read_texts(tmp_path / "a.txt") == ["café"]


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "no text"), (b"a\0b", "UTF-8"), (None, "Cannot read")]
)
def test_files_without_text_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_texts(tmp_path / "a.txt")


@pytest.mark.filterwarnings("ignore::onward.errors.OnwardWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("line", ["é", "Größe;Maß", "±5°;½;€€€;§¶", "ÀÉÎÕÜ àéîõü", "# coding: cp1252 ñ"])
def test_short_and_odd_texts_are_not_misjudged(tmp_path, line, encoding):
    (tmp_path / "a.txt").write_bytes(line.encode(encoding))
    assert read_texts(tmp_path / "a.txt") == [line]


@pytest.mark.filterwarnings("ignore::onward.errors.OnwardWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_it_does_not_matter_where_the_sample_ends(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("onward.data.text._SCAN_BYTES", 8)
    mark, end = "\ufeff" * encoding.endswith("e"), "é" if encoding == "cp1252" else "😀é語"
    for lines in (["a" * length + end * 3, "last"] for length in range(24)):
        (tmp_path / "a.txt").write_bytes((mark + "\n".join(lines)).encode(encoding))
        assert read_texts(tmp_path / "a.txt") == lines


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-8"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "a,y\n1,да\n2,нет"), ("a.jsonl", '{"a":1,"y":"да"}\n{"a":2,"y":"нет"}')]
)
def test_a_named_encoding_overrules_the_detected_one(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding.replace("utf-8", "utf-8-sig")))
    assert load_dataset(tmp_path / name, encoding=encoding).info.class_names == ("да", "нет")
    assert read_texts(tmp_path / name, encoding=encoding) == text.split("\n")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("utf-9", "cannot be read as 'utf-9'"),
        ("hex", "cannot be read as 'hex'"),
        ("utf-8", "Line 2 .* not utf-8.*--encoding"),
    ],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    (tmp_path / "a.csv").write_bytes("a,y\n1,café\n2,thé\n".encode("cp1252"))
    with pytest.raises(DataError, match=rf"a\.csv: .*{message}"):
        load_dataset(tmp_path / "a.csv", encoding=encoding)


@pytest.mark.parametrize("text", ["", "no line feed", "é\r\n\r"])
def test_decoding_in_memory_keeps_line_endings(text):
    assert decode_text(text.encode("utf-8-sig"), "A review") == text
