"""How chats and texts become batches for a language model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onward.data import Samples, batches
from onward.data.language.chat_template import ChatTemplate
from onward.data.language.packing import COUNTED, NO_TOKEN, packed
from onward.data.readers.chats import load_chats
from onward.data.request import Request
from onward.errors import DataError, OnwardWarning
from onward.training.preparation.folder import ModelFolder
from onward.training.preparation.language import Language
from tests.cli.language import tiny
from tests.cli.tasks.material import write_lines

pytest.importorskip("tokenizers")
SYSTEM = "<s> system w1 w2 </s> "
TURNS = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["user", "assistant"] * 2)]


@pytest.fixture(autouse=True)
def _model(in_empty_folder):
    tiny.write_llama("base", "int4")


def read(path, max_length=None, **changes):
    """Each row as text, with the tokens that count in upper case."""
    folder, request = ModelFolder(Path("base/model.onnx")), Request(max_length=max_length)
    rows = load_chats(
        Path(path), request, replace(Language.of(folder).writer(request, folder), **changes)
    ).train
    ids, counted = rows.take(range(len(rows))).inputs.values()
    pairs = (zip(row[row >= 0], flags, strict=False) for row, flags in zip(ids, counted, strict=True))
    return [
        " ".join(tiny.WORDS[n].upper() if counts else tiny.WORDS[n] for n, counts in row) for row in pairs
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*TURNS[:2], TURNS[2]]},
        {"Prompt": "w0", "completion": "w1"},
        {"prompt": TURNS[:1], "completion": TURNS[1:2]},
        {"conversations": [{"from": "human", "value": "w0"}, {"from": "gpt", "value": "w1"}]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "w0"}]}, TURNS[1]]},
    ],
)
def test_every_form_of_a_chat_counts_the_answer_alone(row):
    write_lines("rows.jsonl", [row])
    assert read("rows.jsonl") == [SYSTEM + "<s> user w0 </s> <s> assistant W1 </S>"]


def test_text_counts_whole_and_a_file_of_it_is_not_cut():
    write_lines("rows.jsonl", [{"text": "w1 w2"}, {"prompt": "w1 w2", "completion": " w3"}])
    assert read("rows.jsonl", template=None) == ["W1 W2 </S>", "w1 w2 W3 </S>"]
    Path("book.txt").write_text("w1 w2 w3\r\nw4 w5 w6 w7", encoding="utf-16")
    assert read("book.txt", 4) == ["W1 W2 W3 W4", "W4 W5 W6 W7", "W7 </S>"]


def test_a_template_that_rewrites_earlier_answers_gives_a_row_for_each():
    source = """{% for m in messages %}{{ m.role }} {{ 'yes ' * (loop.last and loop.index is even) }}
    {{ m.content }} {% endfor %}"""
    write_lines("rows.jsonl", [{"messages": TURNS}])
    rows = read("rows.jsonl", template=ChatTemplate(source + "{{ 'assistant' * add_generation_prompt }}", {}))
    assert rows == ["user w0 assistant YES W1", "user w0 assistant w1 user w2 assistant YES W3"]


def test_long_rows_are_cut_and_counted():
    write_lines("rows.jsonl", [{"prompt": "w0 " * n, "completion": "w1 w2"} for n in (1, 2, 9)])
    with pytest.warns(OnwardWarning, match="2 rows were cut at 14 tokens, and 1 with nothing left"):
        assert [row[-10:] for row in read("rows.jsonl", 14)] == ["W1 W2 </S>", "tant W1 W2"]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": TURNS[:1]}, "no answer to learn"),
        ({"messages": "w1"}, "not a list"),
        ({"messages": [TURNS[0], {"role": "assistant"}]}, "message 2 needs"),
        ({"messages": [{"role": "critic", "content": "w1"}, TURNS[1]]}, "Unknown role"),
        ({"question": "w1"}, "no text called 'text'"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line(refusal, row, said):
    Path("rows.jsonl").write_text(json.dumps({"messages": TURNS}) + "\n\n" + json.dumps(row))
    (message,) = refusal("train base rows.jsonl --lora 2").splitlines()
    assert "rows.jsonl: Line 3" in message
    assert said in message


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% include 'x' %}"]
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(DataError, match="The chat template fails"):
        ChatTemplate(source, {}).render(TURNS)


@pytest.mark.parametrize(("layout", "most_shapes", "most_padding"), [("shared", 2, 1.06), ("rows", 5, 2)])
def test_any_lengths_need_few_shapes_and_little_padding(layout, most_shapes, most_padding):
    generator = np.random.default_rng(0)
    lengths, ids = generator.integers(60, 221, (402, 1)), generator.integers(9, 80, (402, 220))
    ids[:, :20] = 1
    places = np.arange(220)
    counted = (places >= lengths - 4) & (places < lengths)
    rows = packed(Samples({"input_ids": np.where(places < lengths, ids, NO_TOKEN), COUNTED: counted}), layout)
    epoch = [batch.inputs for batch in batches(rows, 4, shuffle=True)]
    assert len({tuple(array.shape for array in inputs.values()) for inputs in epoch}) <= most_shapes
    assert sum(inputs["input_ids"].size for inputs in epoch) < most_padding * (lengths - 15).sum()
    labels = np.concatenate([inputs["labels"] for inputs in epoch])
    assert sorted(labels[labels >= 0]) == sorted(ids[counted])
