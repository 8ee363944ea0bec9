"""Raw text: reading it, and turning it into token ids."""

import codecs
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, cast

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
# Bytes that may end inside a UTF-8 character, or between two UTF-16 surrogates.
_CUT_CHARACTER = re.compile(rb"(?s)([\x80-\xff]|[\xd8-\xdb].)\Z")
# Invalid bytes decode to NUL, which no text holds, so that an error can name their line.
_INVALID_AS_NUL = "onward.invalid_as_nul"
codecs.register_error(_INVALID_AS_NUL, lambda error: ("\0", cast(UnicodeDecodeError, error).end))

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
    """Decodes bytes that are in memory, and keeps their line endings. `origin` names them in messages."""
    if not encoding and content.isascii() and b"\0" not in content:
        return content.decode()  # This saves a tenth of the time for IMDB's 50,000 small files.
    with errors_about(origin), io.BytesIO(content) as file:
        return "".join(_decode(file, encoding or _detect(file, origin), size=-1, newline=""))


class TextFile:
    """A text file that is read in blocks, as often as needed. The caller adds the path to errors."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with opened(path) as file:
            self._encoding = encoding or _detect(file, str(path))

    def blocks(self, size: int, skip: int = 0) -> Iterator[str]:
        """Yields about `size` characters at a time, in whole lines with line feeds, after `skip` lines."""
        with opened(self.path) as file:
            for block in _decode(file, self._encoding, size, skip):
                yield block if block.endswith("\n") else block + "\n"


def _detect(file: IO[bytes], origin: str) -> str:
    """Asks charset-normalizer about the first block that is not ASCII, since ASCII fits any answer."""
    from charset_normalizer import from_bytes

    blocks = iter(lambda: file.read(_SCAN_BYTES), b"")
    sample = bytearray(next((block for block in blocks if not block.isascii()), b""))
    while _CUT_CHARACTER.search(sample[-2:]) and len(sample) < MAX_LINE_LENGTH and (more := file.read(4)):
        sample += more
    file.seek(0)
    # `chunk_size=0` turns off the scoring of how plausible the text looks, which misjudges short files
    # and tables of symbols. A byte order mark decides, and then whether the bytes are valid.
    match = from_bytes(
        bytes(sample), steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise DataError(f"It is not text in a known encoding. {_NAME_THE_ENCODING}")
    if match.encoding == "cp1252":
        warn(f"{origin} is not UTF-8 and was read as Windows-1252. If it is not, give --encoding.")
    return match.encoding.replace("_", "-")


def _decode(
    file: IO[bytes], encoding: str, size: int, skip: int = 0, newline: str | None = None
) -> Iterator[str]:
    try:
        with io.TextIOWrapper(file, encoding, _INVALID_AS_NUL, newline) as text:
            for _ in range(skip):
                text.readline()
            line = skip + 1
            while block := text.read(size):
                block += (rest := text.readline(MAX_LINE_LENGTH + 1))
                if (nul := block.find("\0")) >= 0:
                    line += block.count("\n", 0, nul)
                    raise DataError(
                        f"Line {line} holds a NUL, or bytes that are not {encoding}. {_NAME_THE_ENCODING}"
                    )
                last_line = line + block.count("\n", 0, -1)
                if rest and len(block) - block.rfind("\n", 0, -1) - 1 > MAX_LINE_LENGTH:
                    raise DataError(
                        f"It has a line, number {last_line}, over the limit of {MAX_LINE_LENGTH:,} "
                        "characters. Put each row on a line of its own."
                    )
                yield block.removeprefix("\ufeff") if line == 1 else block
                line = last_line + 1
    except (LookupError, UnicodeError) as error:
        raise DataError(
            f"It cannot be read as {encoding!r} ({error}). Name an encoding such as utf-16-le or cp1251."
        ) from error
