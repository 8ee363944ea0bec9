"""Opens a data set's files, packed or unpacked. Nothing is extracted to disk."""

import gzip
import posixpath
import re
import tarfile
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import translate
from io import BufferedIOBase, BufferedReader
from pathlib import Path, PureWindowsPath

from onward.errors import DataError, OnwardWarning

# The largest built-in set unpacks to less than a tenth of this.
MAX_UNPACKED_BYTES = 1 << 32
REPLACE_IT = "Delete it and fetch it again."
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
HELD_OUT = ("val", "valid", "validation", "test")
IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm avif".split()  # noqa: SIM905
)
JSON_SUFFIXES, PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_LONGEST_QUOTE = 60
_LFS = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer, not the data. Run `git lfs pull` to fetch the real file."
# What a file is, by how it begins.
_SIGNATURES: dict[str, tuple[bytes | tuple[bytes, ...], str]] = {
    "lfs": (_LFS, _LFS_ADVICE),
    "zip": (b"PK\x03\x04", "a zip archive or an Excel workbook. Unpack it, or save it as CSV."),
    "excel": (b"\xd0\xcf\x11\xe0", "an Excel workbook. Save it as CSV."),
    "gzip": (_GZIP_MAGIC, "a gzip archive. Unpack it first."),
    "numpy": (b"\x93NUMPY", "a NumPy file. End its name in .npy."),
    "parquet": (b"PAR1\x15", "a Parquet file. End its name in .parquet."),
    "page": ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page. Download the raw file."),
}


class MissingFilesError(DataError):
    """A folder lacks a data set's files, so a download could help."""


def listed(texts: Sequence[str], most: int = 8) -> str:
    """Users' texts for a message: quoted, on one line, and not too many or too long."""
    shown = [
        repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...") for text in texts[:most]
    ]
    return ", ".join(shown) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def warn(message: str) -> None:
    warnings.warn(message, OnwardWarning, stacklevel=3)


@contextmanager
def errors_about(origin: str | Path) -> Iterator[None]:
    """Puts the name of a file in front of every `DataError` that is raised inside."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{origin}: {error}") from error


@contextmanager
def opened(path: Path, expected: Collection[str] = ()) -> Iterator[BufferedReader]:
    """Says what the file is, if it is of a known kind that is not `expected`. The caller adds the path."""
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


def find_file(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Goes by the content and not by the name, since browsers unpack files without renaming them."""
    try:
        with path.open("rb") as file:
            if file.peek(32).startswith(_LFS):
                raise DataError(f"{path} is {_LFS_ADVICE}")
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
            else:
                yield file
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). {REPLACE_IT}") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def read_members(folder: Path, archive: str, root: str, patterns: Sequence[str]) -> dict[str, bytes]:
    """The files under an archive's ``root`` folder that match the glob ``patterns``, by relative name.

    ``folder`` is the archive, holds the archive or the unpacked ``root``, or is that root.
    """
    packed = folder if folder.is_file() else find_file(folder, [archive, archive.removesuffix(".gz")])
    if packed is not None:
        return _read_archive(packed, root, patterns)
    for base in (folder / root, folder):
        if paths := [path for pattern in patterns for path in base.glob(pattern)]:
            try:
                return {path.relative_to(base).as_posix(): path.read_bytes() for path in paths}
            except OSError as error:
                raise DataError(f"Cannot read {error.filename}: {error.strerror}. {REPLACE_IT}") from error
    raise MissingFilesError(f"{folder} holds neither {archive} nor the unpacked {root} folder.")


def _read_archive(path: Path, root: str, patterns: Sequence[str]) -> dict[str, bytes]:
    wanted = re.compile("|".join(map(translate, patterns)))
    members, unpacked = {}, 0
    with open_unpacked(path) as stream:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                check_member_name(member.name, str(path), REPLACE_IT)
                name = posixpath.normpath(member.name).removeprefix(f"{root}/")
                unpacked += member.size
                if unpacked > MAX_UNPACKED_BYTES:
                    raise DataError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. {REPLACE_IT}")
                if member.isfile() and wanted.match(name) and (content := archive.extractfile(member)):
                    members[name] = content.read()
        # tarfile stops silently at a cut or a bad header, and gzip checks its sum only at the very end.
        if set(stream.read(_CHUNK_BYTES)) != {0}:
            raise tarfile.ReadError("no end-of-archive mark")
    return members


def check_member_name(name: str, archive: str, way_out: str) -> None:
    if ".." in name or ":" in name or name.startswith(("/", "\\")):
        either_system = PureWindowsPath(name)
        if either_system.anchor or ".." in either_system.parts:
            raise DataError(f"{archive} has a member, {name!r}, that leaves its folder. {way_out}")
