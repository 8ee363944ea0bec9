"""One thread at a time traces, compiles or runs: programs share their buffers, and models their weights."""

# ruff: noqa: SLF001 (an RLock has no public way to ask who holds it)

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

lock = threading.RLock()
_next_in_line = threading.Lock()


def exclusive() -> AbstractContextManager[object]:
    """Returns `lock` once waiting threads have had their turn. A loop of steps could starve them."""
    if not lock._is_owned():  # type: ignore[attr-defined]
        with _next_in_line, lock:
            pass
    return lock


def exclusively(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @wraps(function)
    def locked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with exclusive():
            return function(*args, **kwargs)

    return locked


def _reset_in_child() -> None:
    global _next_in_line
    _next_in_line = threading.Lock()
    lock.release()


if hasattr(os, "register_at_fork"):  # so that a child never starts in the middle of another thread's step
    os.register_at_fork(
        before=lambda: exclusive().__enter__(), after_in_parent=lock.release, after_in_child=_reset_in_child
    )
