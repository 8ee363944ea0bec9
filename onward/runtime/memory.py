"""One error for running out of memory, whichever library notices it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from onward.errors import OnwardError, OutOfMemoryError

# What ONNX Runtime's arena, C++ and the native kernels say.
_FAILED_ALLOCATION = re.compile(r"Failed to allocate memory|bad_alloc|out of memory")
# The arena's bytes, or NumPy's size with its unit.
_SIZE = re.compile(r"buffer of size (?P<bytes>\d+)|Unable to allocate (?P<number>[\d.]+?)\.? (?P<unit>\w+)")


def as_out_of_memory(error: Exception) -> OutOfMemoryError | None:
    is_reported = not isinstance(error, OnwardError) and _FAILED_ALLOCATION.search(str(error))
    if isinstance(error, OutOfMemoryError) or not (isinstance(error, MemoryError) or is_reported):
        return None
    return OutOfMemoryError(
        f"Out of memory{_wanted(str(error))}. Use a smaller batch (--batch-size; in training, --accumulate "
        "keeps the rows of an update), smaller inputs, or --recompute. If one row does not fit either, the "
        "model itself holds or makes a tensor that is too large for this machine."
    )


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explained := as_out_of_memory(error):
            raise explained from None
        raise


def _wanted(message: str) -> str:
    if (size := _SIZE.search(message)) is None:
        return ""
    amount = f"{int(size['bytes']) / 2**30:.3g} GiB" if size["bytes"] else f"{size['number']} {size['unit']}"
    return f": there is no room for {amount} more"
