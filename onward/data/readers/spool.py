"""Collects rows in memory while they are few, and otherwise in a memory-mapped temporary file."""

import tempfile
from collections.abc import Iterable

import numpy as np

from onward.errors import DataError
from onward.ir import Array

IN_MEMORY_BYTES = 1 << 27


class Spool:
    """The file has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._count = 0
        self._empty: Array = np.empty(0)

    def __del__(self) -> None:
        self._file.close()

    def append(self, rows: Array) -> None:
        self._count += len(rows)
        self._empty = np.empty((0, *rows.shape[1:]), rows.dtype)
        try:
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"Cannot keep the prepared rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error

    def finish(self) -> Array:
        dtype, shape = self._empty.dtype, (self._count, *self._empty.shape[1:])
        with self._file as file:
            if file.tell() > IN_MEMORY_BYTES:
                return np.asarray(np.memmap(file, dtype, "r", shape=shape))
            file.seek(0)
            return np.frombuffer(file.read(), dtype).reshape(shape)


def spooled(parts: Iterable[Array]) -> Array:
    """Concatenates the parts through a `Spool`."""
    spool = Spool()
    for part in parts:
        spool.append(part)
    return spool.finish()
