"""Reads the arrays of .npy and .npz files. Large ones are mapped, and nothing is unpickled."""

import math
import struct
import sys
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy_format

from onward.data.readers import spool
from onward.data.readers.files import check_member_name, errors_about, opened
from onward.data.readers.limits import MAX_ARRAY_BYTES, MAX_ROW_BYTES, MAX_ROWS, MAX_UNPACKED_ARRAY_BYTES
from onward.data.samples import UNNAMED_INPUT
from onward.errors import DataError
from onward.ir import Array

_Order = Literal["C", "F"]

_CHUNK_BYTES = 1 << 22
_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip member's header ends on the lengths of two more fields.
_CORRUPT_FILE_ERRORS = (
    *(EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_arrays(path: Path) -> dict[str, Array]:
    """Returns the arrays by name. That of a .npy file is called "x"."""
    with errors_about(path), opened(path, expected=("zip", "numpy")) as file:
        try:
            if file.peek(8).startswith(b"PK"):
                arrays = _read_archive(file)
            elif file.peek(8).startswith(npy_format.MAGIC_PREFIX):
                _checked_header(file, size := path.stat().st_size, "Its array")
                large = size > spool.IN_MEMORY_BYTES
                arrays = {UNNAMED_INPUT: np.load(path, "r" if large else None, allow_pickle=False)}
            else:
                raise DataError("This is not a NumPy file. Write it with numpy.savez; pickles are not read.")
            for text in (array for array in arrays.values() if array.dtype.kind == "U"):
                if text.ravel("K").view(f"{text.dtype.byteorder}u4").max(initial=0) > sys.maxunicode:
                    raise ValueError("its text is not Unicode")
        except _CORRUPT_FILE_ERRORS as error:
            raise DataError(f"It is damaged or cut short ({error}). Save it again.") from error
    return arrays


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
        shape, order, dtype = _checked_header(stream, member.file_size, f"Array {member.filename[:-4]!r}")
        if member.file_size <= spool.IN_MEMORY_BYTES:
            stream.seek(0)
            return npy_format.read_array(stream, allow_pickle=False)
        # `np.load` cannot map the members of an archive, and would hold them in memory whole.
        if member.compress_type:
            chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
            unpacked = spool.spooled(np.frombuffer(chunk, np.uint8) for chunk in chunks)
            return np.ndarray(shape, dtype, unpacked, order=order)
        header_bytes = stream.tell()
    file.seek(member.header_offset)
    skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return np.memmap(file, dtype, "r", file.tell() + skipped + header_bytes, shape, order)


def _checked_header(stream: IO[bytes], size: int, what: str) -> tuple[tuple[int, ...], _Order, np.dtype[Any]]:
    """Refuses an array by what its header declares, before any memory is allocated for it."""
    first = npy_format.read_magic(stream) == (1, 0)
    read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    nbytes = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise DataError(
            f"{what} is a pickled array of Python objects, and reading that could run code. "
            "Save numbers, with rows of one shape, and text labels with .astype(str)."
        )
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"{dtype}{list(shape)}")
    for amount, limit, unit in (
        (nbytes, MAX_ARRAY_BYTES, "bytes"),
        (math.prod(shape[:1]), MAX_ROWS, "rows"),
        (math.prod(shape[1:]) * dtype.itemsize, MAX_ROW_BYTES, "bytes a row"),
    ):
        if amount > limit:
            raise DataError(
                f"{what} is {dtype}{list(shape)}, over the limit of {limit:,} {unit}. Save a part of it."
            )
    if nbytes > size - stream.tell():
        raise EOFError(f"{dtype}{list(shape)} needs {nbytes:,} bytes")
    return shape, "F" if fortran else "C", dtype
