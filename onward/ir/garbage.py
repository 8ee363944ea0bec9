"""Keeps Python's garbage collector from walking a large graph again and again while it grows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# About 100 MB of nodes. The collector must still run: each pass leaves a graph, which is full of cycles.
_ALLOCATIONS = 1_000_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the collector's threshold while graphs are built. It also works as a decorator."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS, 2, before[2])
    try:
        yield
    finally:
        gc.set_threshold(*before)
