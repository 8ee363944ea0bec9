"""JSON Lines of words and their tags, aligned to a tokenizer's pieces."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onward.data.dataset import Dataset, describe_text
from onward.data.labels import Classes
from onward.data.language.lengths import rounded_up
from onward.data.readers.arrays import IGNORED_LABEL
from onward.data.readers.files import errors_about, listed
from onward.data.readers.tables.json_lines import json_objects
from onward.data.readers.tables.table import name_key, no_rows
from onward.data.request import Request
from onward.data.samples import Samples
from onward.data.text import TextFile
from onward.data.tokenizer import IDS, MASK, Tokenizer
from onward.errors import DataError

_WORDS, _TAGS = ("words", "tokens"), ("tags", "ner_tags", "pos_tags", "upos", "labels", "ner")


class Sentence(NamedTuple):
    place: str
    words: list[str]
    tags: list[str]


def holds_words(path: Path, request: Request) -> bool:
    """Whether the first row has a list of words, and one of tags if the data is labelled."""
    with errors_about(path):
        _, row = next(json_objects(TextFile(path, request.encoding)), ("", {}))
    words, tags = _field(row, request.text or _WORDS), _field(row, request.label or _TAGS)
    has_words = isinstance(words, list) and any(
        isinstance(word, str) and not word.isdecimal() for word in words
    )
    return has_words and (isinstance(tags, list) or not request.labelled)


def read_sentences(path: Path, request: Request) -> list[Sentence]:
    sentences = []
    with errors_about(path):
        for place, row in islice(json_objects(TextFile(path, request.encoding)), request.limit):
            words = _texts(row, request.text or _WORDS, place)
            tags = _texts(row, request.label or _TAGS, place) if request.labelled else []
            if request.labelled and len(tags) != len(words):
                raise DataError(
                    f"{place} has {len(words)} words, but {len(tags)} tags. Give one for each word."
                )
            sentences.append(Sentence(place, words, tags))
        if not any(sentence.words for sentence in sentences):
            raise no_rows()
    return sentences


def load_tagged(path: Path, request: Request, tokenizer: Tokenizer, own: Sequence[str] | None) -> Dataset:
    """`own` names the tags of the model's head. Their order is kept if they hold all of the data's."""
    sentences = read_sentences(path, request)
    counts = Counter(tag for sentence in sentences for tag in sentence.tags)
    names = tuple(own) if own and counts.keys() <= set(own) else None
    with errors_about(path):
        classes = Classes.of(
            counts, replace(request, model=replace(request.model, class_names=names, outputs=None))
        )
        numbers = [classes.number(tag, sentence.place) for sentence in sentences for tag in sentence.tags]
    rows, firsts = aligned(
        [sentence.words for sentence in sentences], tokenizer, is_fixed=bool(request.model.tokens)
    )
    target = np.full(firsts.shape, IGNORED_LABEL)
    target[firsts] = numbers
    return Dataset(
        path.stem, rows.with_target(target), None, describe_text(tokenizer, classes.count, classes.names)
    )


def aligned(
    sentences: Sequence[Sequence[str]], tokenizer: Tokenizer, *, is_fixed: bool
) -> tuple[Samples, Any]:
    """Rows of ids, and a mask of each word's first piece, which carries its tag.

    A long sentence goes on in the next row, so that no word is lost.
    """
    before, after = tokenizer.frame
    room, words = (
        tokenizer.length - len(before) - len(after),
        list({word for row in sentences for word in row}),
    )
    if room < 1:
        raise DataError(f"Rows of {tokenizer.length} tokens have no room for a word. Raise --max-length.")
    # After a space, as a word stands in a text. A word of nothing but spaces still needs a piece.
    texts = [f" {word.encode(errors='replace').decode().strip()}" for word in words]
    pieces = {
        word: ids[:room] or tokenizer.pieces(["?"])[0]
        for word, ids in zip(words, tokenizer.pieces(texts), strict=True)
    }
    rows = [row for sentence in sentences for row in _split([pieces[word] for word in sentence], room)]
    longest = len(before) + len(after) + max(sum(map(len, row)) for row in rows)
    length = tokenizer.length if is_fixed else min(rounded_up(longest), tokenizer.length)
    padded = tokenizer.inputs([""])
    inputs = {name: np.zeros((len(rows), length), np.int64) for name in padded}
    inputs[IDS][:], firsts = padded[IDS][0, padded[MASK][0].argmin()], np.zeros((len(rows), length), bool)
    for number, row in enumerate(rows):
        ids = [*before, *(piece for word in row for piece in word), *after]
        inputs[IDS][number, : len(ids)], inputs[MASK][number, : len(ids)] = ids, 1
        firsts[number, np.cumsum([len(before), *map(len, row[:-1])])] = True
    return Samples(inputs), firsts


def _split(words: list[list[int]], room: int) -> Iterator[list[list[int]]]:
    start = used = 0
    for end, word in enumerate(words):
        if used + len(word) > room:
            yield words[start:end]
            start, used = end, 0
        used += len(word)
    if words:
        yield words[start:]


def _field(row: dict[str, Any], names: Sequence[str]) -> Any:
    return next((row[key] for key in map(name_key, names) if key in row), None)


def _texts(row: dict[str, Any], names: Sequence[str], place: str) -> list[str]:
    found = _field(row, names)
    if not (isinstance(found, list) and all(isinstance(item, str) for item in found)):
        raise DataError(
            f"{place} has no list of texts called {listed(names[:1])}. Write each row as "
            '{"words": [...], "tags": [...]}, or name the keys with --text and --label.'
        )
    return found
