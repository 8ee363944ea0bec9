"""Loading the next batch while the caller works on this one."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")

# Handing over a batch that loads faster than this would cost more than it saves.
SLOW_SECONDS = 0.002
_SLOW_IN_A_ROW = 3


def overlapped(items: Iterator[_Item]) -> Iterator[_Item]:
    """The same items in the same order. Once they prove slow to make, a thread keeps one ahead."""
    slow = 0
    while slow < _SLOW_IN_A_ROW:
        start = time.perf_counter()
        if (item := next(items, None)) is None:
            return
        slow = slow + 1 if time.perf_counter() - start >= SLOW_SECONDS else 0
        yield item
    with ThreadPoolExecutor(1, "onward-loader") as loader:
        coming = loader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = loader.submit(next, items, None)
            yield item
