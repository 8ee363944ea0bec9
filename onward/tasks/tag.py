"""Tagging: each word of a sentence belongs to one class, as in named-entity recognition."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from types import MappingProxyType

import numpy as np

from onward.data import DataInfo, Dataset
from onward.data.readers.files import JSON_SUFFIXES
from onward.data.request import Request
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.surgery.dense_head import classes_per_token
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.ir import Array
from onward.tasks.answers import Table
from onward.tasks.classify import CROSS_ENTROPY, Classify, class_probabilities
from onward.tasks.task import Clues, DataSource, Prediction, texts_in
from onward.training.metrics import Metric
from onward.training.preparation.folder import ModelFolder
from onward.training.preparation.standalone import Splice

_WORD = re.compile(r"\w+(?:['’.-]\w+)*|\S")  # noqa: RUF001
_IN_A_SPAN = re.compile(r"([BIESLU])[-_](.+)")


class Tag(Classify):
    name, needs_a_file = "tag", True
    needs = 'JSON Lines of {"words": [...], "tags": [...]}'
    losses = MappingProxyType({CROSS_ENTROPY: CrossEntropyLoss})

    def suits(self, clues: Clues) -> bool:
        return bool(clues.source and _holds_words(clues.source))

    def read(self, source: DataSource) -> Dataset:
        from onward.data.readers.tagged import load_tagged

        return load_tagged(source.path, source.request, source.tokenizer, source.folder.labels)

    def accepts(self, data: Dataset, request: Request) -> bool:
        return True

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        names, count = model.classes or folder.labels, data.info.classes or 2
        is_same = classes_per_token(analysis_of(model)) == count and names in (None, data.info.class_names)
        if classes or not is_same:
            model.new_head(classes or count, per="token", logits=True)

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        names = info.class_names or ()
        if not any(map(_IN_A_SPAN.fullmatch, names)):
            return ["f1"]
        counts = partial(count_spans, names)
        return [Metric(_f1, "entity_f1", maximize=True, percent=True, per_batch=counts)]

    def predict(self, asked: Prediction) -> bool:
        """A row for each word, or in JSON Lines one for each sentence, as the data has them."""
        from onward.data.readers.tagged import aligned, read_sentences

        source, request, info = asked.source, asked.source.request, asked.card.info
        if asked.out and asked.out.suffix.lower() not in self.suffixes:
            return False
        if _holds_words(source):
            sentences = [sentence.words for sentence in read_sentences(source.path, request)]
        else:
            sentences = list(map(_WORD.findall, texts_in(source.name, request.encoding)[: request.limit]))
        rows, firsts = aligned(sentences, source.tokenizer, is_fixed=bool(request.model.tokens))
        predictor, rows = asked.predictor(self, rows)
        batches = predictor.run(rows, partial(class_probabilities, classes=info.classes if info else None))
        scores = (
            p
            for row, first in zip((r for b in batches for r in b), firsts, strict=True)
            for p in row.T[first]
        )
        names = (info and info.class_names) or source.folder.labels or ()
        tags = (
            (names[n] if (n := int(p.argmax())) < len(names) else n, round(float(p.max()), 4)) for p in scores
        )
        if asked.out and asked.out.suffix.lower() == ".jsonl":
            lines = ([words, [tag for tag, _ in islice(tags, len(words))]] for words in sentences)
            asked.deliver(Table(["words", "tags"], lines), len(sentences))
        else:
            cells = ([number, word, *next(tags)] for number, words in enumerate(sentences) for word in words)
            asked.deliver(Table(["row", "word", "tag", "probability"], cells), sum(map(len, sentences)))
        return True

    def decode(self, splice: Splice) -> None:
        probabilities = splice.probabilities(splice.scores, axis=2)
        splice.output("label", splice.labels(probabilities, axis=2), ["tokens"])
        splice.output("probabilities", probabilities, ["tokens", None])


def _holds_words(source: DataSource) -> bool:
    if source.path.suffix.lower() not in JSON_SUFFIXES:
        return False
    from onward.data.readers.tagged import holds_words

    return holds_words(source.path, source.request)


def count_spans(names: Sequence[str], logits: Array, target: Array) -> Array:
    """The spans that are found whole and with the right type, and the true ones plus the predicted ones."""
    counts, tags = np.zeros(2), [*names, *["O"] * logits.shape[-1]]
    for chosen, wanted in zip(logits.argmax(-1), target, strict=True):
        found, true = (set(_spans([tags[n] for n in row[wanted >= 0]])) for row in (chosen, wanted))
        counts += len(found & true), len(found) + len(true)
    return counts


def _spans(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """As CoNLL's script reads them, in which an I- after another type starts a span too."""
    start, kind = 0, None
    for position, tag in enumerate([*tags, "O"]):
        prefix, new = found.groups() if (found := _IN_A_SPAN.fullmatch(tag)) else ("O", None)
        if new != kind or prefix in "BSU" or tags[position - 1][0] in "ESLU":
            if kind:
                yield kind, start, position
            start, kind = position, new


def _f1(counts: Array) -> float:
    return float(2 * counts[0] / max(counts[1], 1))
