"""Turns the bytes of text files and tables into text."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from onward.data.readers.files import errors_about, opened
from onward.data.readers.limits import MAX_LINE_LENGTH
from onward.errors import DataError, warn

_SCAN_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."
# Bytes that may end inside a UTF-8 character, or between two UTF-16 surrogates.
_CUT_CHARACTER = re.compile(rb"(?s)([\x80-\xff]|[\xd8-\xdb].)\Z")
# Invalid bytes decode to NUL, which no text holds, so that an error can name their line.
_INVALID_AS_NUL = "onward.invalid_as_nul"
codecs.register_error(_INVALID_AS_NUL, lambda error: ("\0", cast(UnicodeDecodeError, error).end))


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
        return content.decode()  # A shortcut, since IMDB has 50,000 small files.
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
