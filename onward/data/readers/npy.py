"""Reads the arrays of .npy and .npz files. Large ones are mapped, and nothing is unpickled."""

import math
import struct
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from onward.data.readers import spool
from onward.data.readers.files import check_member_name, opened
from onward.data.readers.limits import MAX_ARRAY_BYTES, MAX_ROW_BYTES, MAX_ROWS, MAX_UNPACKED_ARRAY_BYTES
from onward.data.samples import UNNAMED_INPUT, Array
from onward.errors import DataError

_CHUNK_BYTES = 1 << 22
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends on the lengths of the name and the extras
# What NumPy's header parser and zipfile raise between them on a damaged file.
_DAMAGE = (
    *(EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, content: Any) -> Array:
        if (
            self.dtype.kind == "U"
            and np.frombuffer(content, f"{self.dtype.byteorder}u4").max(initial=0) > sys.maxunicode
        ):
            raise ValueError("its text is not Unicode")
        return np.frombuffer(content, self.dtype).reshape(self.shape, order=self.order)


def read_arrays(path: Path) -> dict[str, Array]:
    """By name. The array of a .npy file is called "x"."""
    with _refusing_damage(), opened(path, expected=("zip", "numpy")) as file:
        start = file.peek(8)
        if start.startswith(b"PK"):
            return _read_archive(file)
        if not start.startswith(npy_format.MAGIC_PREFIX):
            raise DataError("This is not a NumPy file. Write it with numpy.savez; pickles are not read.")
        header = _read_header(file, path.stat().st_size, "Its array")
        return {UNNAMED_INPUT: header.array(_content(file, file.tell(), header.nbytes))}


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"It is damaged or cut short ({error}). Save it again.") from error


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            check_member_name(member.filename, "It", "Save it again with numpy.savez.")
        if sum(member.file_size for member in members if member.compress_type) > MAX_UNPACKED_ARRAY_BYTES:
            raise DataError(
                f"It unpacks to more than the limit of {MAX_UNPACKED_ARRAY_BYTES >> 30} GiB. "
                "Save it without compression, with numpy.savez."
            )
        arrays = (member for member in members if member.filename.endswith(".npy"))
        return {member.filename[:-4]: _read_member(file, archive, member) for member in arrays}


def _read_member(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is not packed as NumPy packs")
    with archive.open(member) as stream:
        header = _read_header(stream, member.file_size, f"Array {member.filename[:-4]!r}")
        if header.nbytes <= spool.IN_MEMORY_BYTES:
            return header.array(stream.read(header.nbytes))
        if member.compress_type:
            chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
            unpacked = spool.spooled(np.frombuffer(chunk, np.uint8) for chunk in chunks)
            return header.array(unpacked[: header.nbytes])
        header_bytes = stream.tell()
    file.seek(member.header_offset)
    skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return header.array(_content(file, file.tell() + skipped + header_bytes, header.nbytes))


def _read_header(stream: IO[bytes], size: int, what: str) -> _Header:
    first = npy_format.read_magic(stream) == (1, 0)
    read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    header = _Header(shape, "F" if fortran else "C", dtype)
    if dtype.hasobject:
        raise DataError(
            f"{what} is a pickled array of Python objects, and reading that could run code. "
            "Save numbers, with rows of one shape, and text labels with .astype(str)."
        )
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"{dtype}{list(shape)}")
    for amount, limit, unit in (
        (header.nbytes, MAX_ARRAY_BYTES, "bytes"),
        (math.prod(shape[:1]), MAX_ROWS, "rows"),
        (math.prod(shape[1:]) * dtype.itemsize, MAX_ROW_BYTES, "bytes a row"),
    ):
        if amount > limit:
            raise DataError(
                f"{what} is {dtype}{list(shape)}, over the limit of {limit:,} {unit}. Save a part of it."
            )
    if header.nbytes > size - stream.tell():
        raise EOFError(f"{dtype}{list(shape)} needs {header.nbytes:,} bytes")
    return header


def _content(file: IO[bytes], offset: int, size: int) -> Any:
    if size > spool.IN_MEMORY_BYTES:
        return np.memmap(file, np.uint8, "r", offset, (size,))
    file.seek(offset)
    return file.read(size)
