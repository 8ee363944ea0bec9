"""Splits text into words, and maps the commonest words to token ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from onward.data.readers.limits import MAX_TOKENS
from onward.errors import DataError

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
USUAL_LENGTH, _SHORTEST_LENGTH = 200, 16

# Stored vocabularies depend on these patterns. A score such as 7/10, and a word such as "isn't", stay whole.
_TOKEN = re.compile(r"\w+(?:'\w+|/10\b)*|[!?]")
_LINE_BREAK_TAG = re.compile(r"<br\s*/?>")


def check_length(tokens: int) -> None:
    if not 1 <= tokens <= MAX_TOKENS:
        raise DataError(
            f"A text must be encoded as at least 1 token and at most {MAX_TOKENS:,}, not {tokens}."
        )


def tokenize(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return _TOKEN.findall(_LINE_BREAK_TAG.sub(" ", plain))


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """Maps texts to rows of ``length`` ids: 0 is padding, 1 an unknown word, and ``words`` count from 2."""

    words: tuple[str, ...]
    length: int = USUAL_LENGTH

    def __post_init__(self) -> None:
        check_length(self.length)

    @classmethod
    def build(
        cls, texts: Iterable[str], *, words: int = 20_000, length: int | None = USUAL_LENGTH
    ) -> "Vocabulary":
        """The commonest words of ``texts``. Ties go by spelling, so the texts' order does not matter.

        Without ``length``, rows have room for the longest text, up to the usual length.
        """
        longest = _SHORTEST_LENGTH
        counts: Counter[str] = Counter()
        for text in texts:
            tokens = tokenize(text)
            counts.update(tokens)
            longest = max(longest, len(tokens))
        length = min(longest, USUAL_LENGTH) if length is None else length
        return cls(tuple(sorted(counts, key=lambda word: (-counts[word], word))[:words]), length)

    def __len__(self) -> int:
        """The number of ids, padding and unknown included: the rows that an embedding needs."""
        return FIRST_WORD + len(self.words)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self.words)} words, length={self.length})"

    def encode(self, texts: str | Sequence[str]) -> NDArray[np.int64]:
        """Ids of shape ``[len(texts), length]``, padded at the end. A long text loses its middle."""
        if isinstance(texts, str):
            texts = [texts]
        ids = np.full((len(texts), self.length), PADDING, np.int64)
        # Reviews state their verdict at the start and, more often, at the end.
        opening = self.length // 4
        id_of = self._ids.get
        for row, text in zip(ids, texts, strict=True):
            tokens = tokenize(text)
            if len(tokens) > self.length:
                del tokens[opening : opening + len(tokens) - self.length]
            # A model masks the padding, so a row of only padding would leave it nothing to pool.
            found = [id_of(token, UNKNOWN) for token in tokens] or [UNKNOWN]
            row[: len(found)] = found
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[n - FIRST_WORD] if n > UNKNOWN else "?" for n in ids if n != PADDING)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words, FIRST_WORD)}
