"""Named entities in sentences of IMDB's reviews, model-labelled by `dslim/bert-base-NER`."""

import re
from functools import partial
from itertools import chain, islice

import torch

from benchmarks import pretrained
from benchmarks.tasks import Result, _references
from onward.tasks.tag import count_spans


def _encoded(tokenizer, sentences):
    """The batch, and for each sentence the position of each word's first piece."""
    batch = tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
    return batch, [
        [batch.word_ids(n).index(word) for word in range(len(words))] for n, words in enumerate(sentences)
    ]


def write(folder, data_dir):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    name = "dslim/bert-base-NER"
    tokenizer, teacher = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForTokenClassification.from_pretrained(name),
    )
    for split, count in (("train", 1500), ("test", 500)):
        texts = chain.from_iterable(
            review[:2] for review in _references.reviews_in_sentences(data_dir, split)
        )
        named = (
            text
            for text in texts
            if text.isascii() and text.isprintable() and re.search(r" [A-Z][a-z]", text)
        )
        sentences, rows = [re.findall(r"\w+|\S", text) for text in islice(named, count)], []
        for start in range(0, count, 20):
            batch, firsts = _encoded(tokenizer, some := sentences[start : start + 20])
            with torch.no_grad():
                chosen = teacher(**batch).logits.argmax(-1).tolist()
            for words, tags, places in zip(some, chosen, firsts, strict=True):
                rows.append({"words": words, "tags": [teacher.config.id2label[tags[n]] for n in places]})
        _references.write_lines(folder / f"{split}.jsonl", rows)


def reference(data, lr):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    train, test = (_references.read_lines(data / f"{split}.jsonl") for split in ("train", "test"))
    names = sorted({tag for row in train + test for tag in row["tags"]})
    tokenizer = AutoTokenizer.from_pretrained(_references.MINILM)
    net = AutoModelForTokenClassification.from_pretrained(_references.MINILM, num_labels=len(names))

    def run(rows):
        batch, firsts = _encoded(tokenizer, [row["words"] for row in rows])
        labels = torch.full_like(batch["input_ids"], -100)
        for own, row, places in zip(labels, rows, firsts, strict=True):
            own[places] = torch.tensor(list(map(names.index, row["tags"])))
        return net(**batch, labels=labels), labels

    _references.train(
        net, lambda chosen: run([train[n] for n in chosen])[0].loss, len(train), lr=lr, epochs=3, batch_size=8
    )
    with torch.no_grad():
        output, labels = run(test)
    right, total = count_spans(names, output.logits.numpy(), labels.numpy())
    return 2 * right / total


def compare(bench):
    data = bench.made("entities", partial(write, data_dir=bench.data_dir))
    model = bench.made("minilm", pretrained.minilm)
    ours = partial(bench.score, model, data / "train.jsonl", data / "test.jsonl", "entity_f1")
    yield Result(
        "tag",
        "entity_f1",
        bench.kept("tag", ours),
        bench.kept("tag-reference", partial(reference, data, 5e-5)),
    )
