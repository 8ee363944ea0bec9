"""Raw text: reading it, and turning it into token ids."""

import codecs
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TextIO

import numpy as np
from numpy.typing import NDArray

from onward.data.readers.files import opened, warn
from onward.data.readers.limits import MAX_LINE_LENGTH, MAX_TOKENS
from onward.errors import DataError

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
USUAL_LENGTH, _SHORTEST_LENGTH = 200, 16
_SCAN_BYTES = 1 << 20

# Saved vocabularies depend on these two. A score such as 7/10, and a word such as "isn't", stay whole.
_TOKEN = re.compile(r"\w+(?:'\w+|/10\b)*|[!?]")
_LINE_BREAK_TAG = re.compile(r"<br\s*/?>")

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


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
        # People state their view at the start and, above all, at the end.
        opening = self.length // 4
        id_of = self._ids.get
        for row, text in zip(ids, texts, strict=True):
            tokens = tokenize(text)
            if len(tokens) > self.length:
                del tokens[opening : opening + len(tokens) - self.length]
            # A row of nothing but padding would leave a model that masks it with nothing to pool.
            found = [id_of(token, UNKNOWN) for token in tokens] or [UNKNOWN]
            row[: len(found)] = found
        return ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words, FIRST_WORD)}


def read_texts(path: str | Path) -> list[str]:
    """The lines of a text file, stripped, without the blank ones."""
    try:
        with TextFile(Path(path).expanduser()).open() as file:
            text = file.read()
    except DataError as error:
        raise DataError(f"{path}: {error} It should hold one text a line.") from error
    return split_lines(text, str(path))


class TextFile:
    """A file that is known to be text, in lines of a bounded length. The caller adds the path to errors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as file:
            self._encoding = _find_encoding(file, "It", str(path))

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Every kind of line ending arrives as a line feed."""
        with opened(self.path) as file, io.TextIOWrapper(file, self._encoding) as text:
            yield text


def split_lines(text: str, origin: str) -> list[str]:
    # str.splitlines would also split at form feeds and other separators inside a text.
    lines = (line.strip() for line in re.split(r"\r\n?|\n", text))
    if texts := [line for line in lines if line]:
        return texts
    raise DataError(f"{origin} holds no text. Give a file of one text a line.")


def decode_text(content: bytes, origin: str) -> str:
    if content.isascii() and b"\0" not in content:
        return content.decode()
    return content.decode(_find_encoding(io.BytesIO(content), origin, origin))


def _find_encoding(file: IO[bytes], subject: str, origin: str) -> str:
    """Follows a byte order mark; without one, tries UTF-8 and then Windows-1252."""
    start = file.read(4)
    marked = [encoding for marks, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(marks)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        file.seek(0)
        with suppress(UnicodeError):
            _scan(file, encoding, subject)
            if encoding == "cp1252":
                warn(f"{origin} is not UTF-8 and was read as Windows-1252. If it is not, save it as UTF-8.")
            return encoding
    raise DataError(f"{subject} is not text in a known encoding. Save it as UTF-8.")


def _scan(file: IO[bytes], encoding: str, subject: str) -> None:
    line, length = 1, 0
    for text in codecs.iterdecode(iter(lambda: file.read(_SCAN_BYTES), b""), encoding):
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise DataError(
                f"{subject} is not text in a known encoding: line {line} holds a NUL. Save it as UTF-8."
            )
        end = max(text.rfind("\n"), text.rfind("\r"))
        line, length = line + text.count("\n"), (0 if end >= 0 else length) + len(text) - end - 1
        if length > MAX_LINE_LENGTH:
            raise DataError(
                f"{subject} has a line, number {line}, over the limit of {MAX_LINE_LENGTH:,} characters. "
                "Put each row on a line of its own."
            )
