"""Opens the user's files, and words the errors about them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PureWindowsPath

from onward.errors import DataError

GZIP_MAGIC = b"\x1f\x8b"
HELD_OUT = ("val", "valid", "validation", "test")
IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm avif".split()  # noqa: SIM905
)
JSON_SUFFIXES, PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_LONGEST_QUOTE = 60
LFS_MAGIC = b"version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer, not the data. Run `git lfs pull` to fetch the real file."
# The first bytes of files that users give by mistake, and the advice for each.
_SIGNATURES: dict[str, tuple[bytes | tuple[bytes, ...], str]] = {
    "lfs": (LFS_MAGIC, LFS_ADVICE),
    "zip": (b"PK\x03\x04", "a zip archive or an Excel workbook. Unpack it, or save it as CSV."),
    "excel": (b"\xd0\xcf\x11\xe0", "an Excel workbook. Save it as CSV."),
    "gzip": (GZIP_MAGIC, "a gzip archive. Unpack it first."),
    "numpy": (b"\x93NUMPY", "a NumPy file. End its name in .npy."),
    "parquet": (b"PAR1\x15", "a Parquet file. End its name in .parquet."),
    "page": ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page. Download the raw file."),
}


def listed(texts: Sequence[str], most: int = 8) -> str:
    """Quotes the user's texts for a message: on one line, and not too many or too long."""
    shown = [
        repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...") for text in texts[:most]
    ]
    return ", ".join(shown) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


@contextmanager
def errors_about(origin: str | Path) -> Iterator[None]:
    """Puts the name of a file in front of every `DataError` that is raised inside."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{origin}: {error}") from error


@contextmanager
def opened(path: Path, expected: Collection[str] = ()) -> Iterator[BufferedReader]:
    """Opens a file, and refuses the kinds in `_SIGNATURES` that are not `expected`. Errors lack the path."""
    try:
        if path.exists() and not path.is_file():
            raise DataError("This is not a plain file. Save the data in one.")
        with path.open("rb") as file:
            start = file.peek(32)
            if not start:
                raise DataError("It is empty. Save or fetch it again.")
            for kind, (signature, advice) in _SIGNATURES.items():
                if kind not in expected and start.startswith(signature):
                    raise DataError(f"This is {advice}")
            yield file
    except OSError as error:
        raise DataError(f"Cannot read it ({error.strerror or error}). Check the path.") from error
    except MemoryError as error:
        raise DataError("It does not fit in memory. Save a part of it.") from error


def check_member_name(name: str, archive: str, way_out: str) -> None:
    if ".." in name or ":" in name or name.startswith(("/", "\\")):
        either_system = PureWindowsPath(name)
        if either_system.anchor or ".." in either_system.parts:
            raise DataError(f"{archive} has a member, {name!r}, that leaves its folder. {way_out}")
