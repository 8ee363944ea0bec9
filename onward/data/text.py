"""Raw text: reading it, and turning it into token ids."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from onward.data.readers.files import errors_about, opened, warn
from onward.data.readers.limits import MAX_LINE_LENGTH, MAX_TOKENS
from onward.errors import DataError

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
USUAL_LENGTH, _SHORTEST_LENGTH = 200, 16
_SCAN_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."
_CUT_CHARACTER = re.compile(rb"(?s)([\x80-\xff]|[\xd8-\xdb].)\Z")

# Saved vocabularies depend on these two. A score such as 7/10, and a word such as "isn't", stay whole.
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


def read_texts(path: str | Path, *, encoding: str | None = None) -> list[str]:
    """The lines of a text file, stripped, without the blank ones. ``encoding`` overrules the detected one."""
    try:
        text = "".join(TextFile(Path(path).expanduser(), encoding).blocks(_SCAN_BYTES))
    except DataError as error:
        raise DataError(f"{path}: {error} It should hold one text a line.") from error
    return split_lines(text, str(path))


def split_lines(text: str, origin: str) -> list[str]:
    # str.splitlines would also split at form feeds and other separators inside a text.
    lines = (line.strip() for line in re.split(r"\r\n?|\n", text))
    if texts := [line for line in lines if line]:
        return texts
    raise DataError(f"{origin} holds no text. Give a file of one text a line.")


def decode_text(content: bytes, origin: str, encoding: str | None = None) -> str:
    """Decodes bytes that are in memory. `origin` names them in messages."""
    with errors_about(origin):
        return "".join(_decoding(io.BytesIO(content), encoding or _detect(content, origin), len(content)))


class TextFile:
    """A text file that is read in blocks, as often as needed. The caller adds the path to errors."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with opened(path) as file:
            self._encoding = encoding or _detect(_sample(file), str(path))

    def blocks(self, size: int, skip: int = 0) -> Iterator[str]:
        """Yields about `size` characters at a time, in whole lines with line feeds, after `skip` lines."""
        with opened(self.path) as file:
            yield from _decoding(file, self._encoding, size, skip)


def _detect(sample: bytes, origin: str) -> str:
    from charset_normalizer import from_bytes

    # `chunk_size=0` turns off the scoring of how plausible the text looks, which misjudges short files
    # and tables of symbols. A byte order mark decides, and then whether the bytes are valid.
    found = from_bytes(sample, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    if (match := found.best()) is None:
        raise DataError(f"It is not text in a known encoding. {_NAME_THE_ENCODING}")
    if match.encoding == "cp1252":
        warn(f"{origin} is not UTF-8 and was read as Windows-1252. If it is not, give --encoding.")
    return match.encoding


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is not ASCII, since ASCII says nothing about the encoding."""
    blocks = iter(lambda: file.read(_SCAN_BYTES), b"")
    sample = bytearray(next((block for block in blocks if not block.isascii()), b""))
    # The block must not end inside a UTF-8 character or between UTF-16 surrogates.
    while _CUT_CHARACTER.search(sample[-2:]) and len(sample) < MAX_LINE_LENGTH and (more := file.read(4)):
        sample += more
    return bytes(sample)


def _decoding(file: IO[bytes], encoding: str, size: int, skip: int = 0) -> Iterator[str]:
    line = 1 + skip
    try:
        with io.TextIOWrapper(file, encoding) as text:
            for _ in range(skip):
                text.readline()
            while block := text.read(size):
                block = (block + text.readline(MAX_LINE_LENGTH + 1)).removesuffix("\n")
                block = block.removeprefix("\ufeff") if line == 1 else block
                if (nul := block.find("\0")) >= 0:
                    line += block.count("\n", 0, nul)
                    raise DataError(
                        f"It is not text in a known encoding: line {line} holds a NUL. {_NAME_THE_ENCODING}"
                    )
                line += block.count("\n")
                if len(block) - block.rfind("\n") - 1 > MAX_LINE_LENGTH:
                    raise DataError(
                        f"It has a line, number {line}, over the limit of {MAX_LINE_LENGTH:,} characters. "
                        "Put each row on a line of its own."
                    )
                line += 1
                yield block + "\n"
    except LookupError as error:
        raise DataError(f"{encoding!r} is not an encoding. Give a name such as utf-8 or cp1251.") from error
    except UnicodeError as error:
        raise DataError(
            f"It is not {encoding} text: line {line} or a later one has other bytes. {_NAME_THE_ENCODING}"
        ) from error
