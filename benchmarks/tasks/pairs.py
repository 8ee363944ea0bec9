"""Two sentences of one IMDB review are a pair. The reference is the recipe of sentence-transformers."""

from functools import partial
from itertools import islice

import torch
from torch.nn import functional

from benchmarks import pretrained
from benchmarks.tasks import Result, _references


def write(folder, data_dir):
    for split in ("train", "test"):
        reviews = (review for review in _references.reviews_in_sentences(data_dir, split) if len(review) > 2)
        rows = ({"anchor": review[0], "positive": " ".join(review[1:3])} for review in islice(reviews, 1000))
        _references.write_lines(folder / f"{split}.jsonl", rows)


def reference(data, lr, epochs=3):
    from transformers import AutoModel, AutoTokenizer

    train, test = (_references.read_lines(data / f"{split}.jsonl") for split in ("train", "test"))
    tokenizer, net = (
        AutoTokenizer.from_pretrained(_references.MINILM),
        AutoModel.from_pretrained(_references.MINILM),
    )

    def embed(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        return functional.normalize(
            (net(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        )

    def scores(rows):
        return 20 * embed([row["anchor"] for row in rows]) @ embed([row["positive"] for row in rows]).T

    def loss_of(chosen):
        return functional.cross_entropy(scores([train[n] for n in chosen]), torch.arange(len(chosen)))

    if epochs:
        _references.train(net, loss_of, len(train), lr=lr, epochs=epochs, batch_size=32)
    with torch.no_grad():
        return (scores(test).argmax(1) == torch.arange(len(test))).float().mean().item()


def compare(bench):
    data = bench.made("sentence-pairs", partial(write, data_dir=bench.data_dir))
    model = bench.made("minilm", pretrained.minilm)
    ours = bench.kept(
        "pairs", partial(bench.score, model, data / "train.jsonl", data / "test.jsonl", "recall1")
    )
    yield Result("pairs", "recall1", ours, bench.kept("pairs-reference", partial(reference, data, 2e-5)))
    yield Result("pairs, against no training", "recall1", ours, reference(data, 0, epochs=0))
