"""Running a graph whose Loop may never end, in a way that a signal can stop.

Python runs its signal handlers in the main thread, and only between calls. So another thread makes the call.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1  # a signal that reaches another thread does not wake this one


def run_interruptibly(run: Callable[[Any], _Result], options: Any) -> _Result:
    """Calls `run` with ONNX Runtime's `RunOptions`, through which it is ended if a handler raises."""
    options.terminate = False
    if threading.current_thread() is not threading.main_thread():
        return run(options)
    running = _runner().submit(run, options)
    try:
        while not wait([running], _POLL_SECONDS).done:
            pass
    finally:
        options.terminate = True
        wait([running])
    return running.result()


@cache
def _runner() -> ThreadPoolExecutor:
    """Always the same thread, since native kernels keep a thread pool and scratch memory for each caller."""
    return ThreadPoolExecutor(1, "onward-loops")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runner.cache_clear)
