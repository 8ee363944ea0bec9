"""Tagging and sentence pairs."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import onward as library
from onward.data import Samples, batches
from onward.data.readers.tagged import aligned
from onward.data.tokenizer import Tokenizer
from onward.frontend.losses.contrastive import InBatchNegativesLoss
from onward.tasks.tag import count_spans
from onward.training.preparation.bucketing import bucketed
from tests.cli.results import metrics, table
from tests.cli.tasks.material import write_encoder, write_lines
from tests.frontend.imported.files_and_runs import model_from, normal

pytest.importorskip("tokenizers")
TAGS = {"Anna": "B-PER", "Rome": "B-LOC", "New": "B-LOC", "York": "I-LOC"}
TRAIN = "--tokenizer encoder/tokenizer.json --optimizer adam --lr 0.03 --bs 8 --out run"


@pytest.fixture(autouse=True)
def _encoder(in_empty_folder):
    write_encoder()


def sentences(count=40):
    generator, phrases = np.random.default_rng(0), ["the cats", "Anna", "saw", "in Rome", "New York", "dogs"]
    rows = (" ".join(generator.choice(phrases, generator.integers(1, 6))).split() for _ in range(count))
    return [{"words": words, "tags": [TAGS.get(word, "O") for word in words]} for words in rows]


def test_tags_are_guessed_trained_and_answered_word_by_word(onward):
    write_lines("rows.jsonl", rows := sentences())
    assert "tag (guessed" in onward("train encoder rows.jsonl --val-split 0.2 --max-length 8", TRAIN).out
    assert (
        metrics("run")[-1]["val_entity_f1"]
        == json.loads(onward("eval run rows.jsonl --json").out)["entity_f1"]
        == 1
    )
    onward("predict run rows.jsonl --out answers.jsonl")
    assert list(map(json.loads, Path("answers.jsonl").read_text().splitlines())) == rows
    answers = table(onward("predict run", ["Anna saw cats in New York"]).out)
    assert [row["tag"] for row in answers] == ["B-PER", "O", "O", "O", "B-LOC", "I-LOC"]
    assert "still takes token ids" in onward("export run --standalone --out alone.onnx").err
    feeds = {"input_ids": np.array([[2, 9, 10, 3]])}
    assert onnxruntime.InferenceSession("alone.onnx").run(["label"], feeds)[0][0, 1:3].tolist() == [
        "B-PER",
        "B-LOC",
    ]


def test_a_tag_goes_to_the_first_piece_and_a_long_sentence_loses_no_word():
    tokenizer = Tokenizer.read(Path("encoder"), 6)
    rows, firsts = aligned([["cats", "saw", "dogs", " "], [], ["Anna"]], tokenizer, is_fixed=True)
    assert rows.take(range(3)).inputs["input_ids"].tolist() == [
        [2, 5, 13, 7, 3, 0],
        [2, 6, 13, 14, 3, 0],
        [2, 9, 3, 0, 0, 0],
    ]
    assert [np.flatnonzero(row).tolist() for row in firsts] == [[1, 3], [1, 3], [1]]


def test_an_entity_counts_only_whole():
    names, wanted = ["O", "B-X", "I-X", "I-Y"], np.array([[1, 2, -100, 0, 1, 1, 3]])
    assert count_spans(names, np.eye(4)[[[1, 0, 2, 0, 2, 1, 3]]], wanted).tolist() == [3, 8]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"words": ["a", "b"], "tags": ["O"]}, "Line 3 has 2 words, but 1 tags"),
        ({"words": "a b", "tags": ["O", "O"]}, "Line 3 has no list of texts called 'words'"),
        ({"words": ["a"], "tags": [""]}, "Line 3 has no label"),
    ],
)
def test_a_bad_sentence_gets_one_message_with_its_line(refusal, row, said):
    write_lines("rows.jsonl", [*sentences(2), row])
    (message,) = refusal("train encoder rows.jsonl", TRAIN).splitlines()
    assert f"rows.jsonl: {said}" in message


def write_pairs(path="pairs.csv"):
    rows = [f"{n},w{n + 12} {'the ' * (n % 3)},w{n}" for n in range(12)]
    Path(path).write_text("\n".join(["id,answer,question", *rows]))


def test_pairs_are_guessed_and_the_file_gives_embeddings(onward):
    write_pairs()
    assert "pairs (guessed" in onward("train encoder pairs.csv --val pairs.csv --epochs 60", TRAIN).out
    assert metrics("run")[0]["val_recall1"] < metrics("run")[-1]["val_recall1"] == 1
    assert json.loads(onward("eval run pairs.csv --json").out)["recall1"] == 1
    assert min(float(row["similarity"]) for row in table(onward("predict run pairs.csv").out)) > 0.3
    onward("predict run w3 --out vector.npy")
    feeds = {"input_ids": np.array([[2, 18, 3, 0]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    (vector,) = onnxruntime.InferenceSession("run/model.onnx").run(["sentence_embedding"], feeds)
    np.testing.assert_allclose(np.load("vector.npy"), vector, atol=1e-6)


def test_an_empty_text_is_refused_and_labels_are_not_taken_for_answers(refusal):
    Path("pairs.csv").write_text("question,answer\nthe cat,w1\nthe dog, \nw3,w4\n")
    assert "Line 3, column 'answer', is empty" in refusal("train encoder pairs.csv", TRAIN)
    Path("reviews.csv").write_text("review,verdict\n" + "".join(f"w{n},{'ab'[n % 2]}\n" for n in range(12)))
    assert "--label COLUMN" in refusal("train encoder reviews.csv", TRAIN)


def test_a_repeated_answer_is_no_negative():
    vectors = torch.nn.functional.normalize(
        torch.randn(3, 3, 5, generator=torch.Generator().manual_seed(0)), dim=-1
    )
    ids = np.array([[0, 1, 2], [3, 1, 4], [5, 6, 7]])
    logits = 20 * vectors[:, 0] @ torch.cat([vectors[:, 1], vectors[:, 2]]).T
    logits[0, 1] = logits[1, 0] = -torch.inf
    trainer = library.Trainer(library.nn.Identity(), InBatchNegativesLoss(), library.optim.SGD())
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(3)).item()
    assert trainer.evaluate((vectors, ids)).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("masks_padding", [True, False])
def test_padding_is_cut_off_only_where_that_changes_nothing(masks_padding):
    model = library.load("encoder/model.onnx").new_head(2)
    if not masks_padding:
        text = """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] y) {
            e = Gather(table, input_ids)  y = ReduceMean<axes = [1], keepdims = 0>(e)
        }"""
        model = library.load(model_from(text, {"table": normal(40, 2)}, opset=17))
    lengths = np.random.default_rng(0).integers(1, 65, 203)
    mask = (np.arange(64) < lengths[:, None]).astype(np.int64)
    rows = Samples({"input_ids": mask * (4 + lengths[:, None] % 30), "attention_mask": mask}, lengths % 2)
    epoch = list(batches(bucketed(rows, model), 4, shuffle=True))
    assert {batch.inputs["input_ids"].shape[1] for batch in epoch} == (
        {16, 32, 48, 64} if masks_padding else {64}
    )
    assert sorted(n for batch in epoch for n in batch.inputs["attention_mask"].sum(1)) == sorted(lengths)
    trainer = library.Trainer(model, "cross_entropy", library.optim.SGD())
    assert trainer.evaluate(epoch).loss == pytest.approx(trainer.evaluate(rows).loss, rel=1e-5)
