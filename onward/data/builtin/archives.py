"""Opens the files of a built-in data set, packed or unpacked. Nothing is extracted to disk."""

import gzip
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import translate
from io import BufferedIOBase
from pathlib import Path

from onward.data.readers.files import GZIP_MAGIC, LFS_ADVICE, LFS_MAGIC, check_member_name
from onward.errors import DataError

# The largest built-in set unpacks to less than a tenth of this.
MAX_UNPACKED_BYTES = 1 << 32
REPLACE_IT = "Delete it and fetch it again."


class MissingFilesError(DataError):
    """A folder lacks a data set's files, so a download could help."""


def find_file(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Detects gzip by content and not by name, since browsers unpack files without renaming them."""
    try:
        with path.open("rb") as file:
            if file.peek(32).startswith(LFS_MAGIC):
                raise DataError(f"{path} is {LFS_ADVICE}")
            if file.peek(2).startswith(GZIP_MAGIC):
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
        # tarfile stops silently at a truncated or bad header, and gzip checks its CRC only at the end.
        if set(stream.read(1 << 20)) != {0}:
            raise tarfile.ReadError("no end-of-archive mark")
    return members
