"""Defers SIGINT and SIGTERM until the run has been saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

# A terminal and a launcher may both forward one Ctrl-C, so signals this close together count as one.
_ECHO_SECONDS = 1
_listener: ContextVar["StopRequest | None"] = ContextVar("listener", default=None)


class LoaderStopped(Exception):
    """The deferred signal has killed the data loader. All ranks raise it."""


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._time = 0.0
        self._earlier_handlers: dict[int, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A second signal stops at once. One that the process was told to ignore stays ignored."""
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._earlier_handlers = {number: signal.signal(number, self._handle) for number in handled}
        token = _listener.set(self)
        try:
            yield
        finally:
            _listener.reset(token)
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal, self._time = number, time.monotonic()
            # A signal to the whole group also ends a loader's workers, and PyTorch's handler would raise.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._earlier_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        elif time.monotonic() - self._time > _ECHO_SECONDS:
            stop_for(number)


def is_stopping() -> bool:
    """Whether a signal has arrived and is being deferred."""
    listener = _listener.get()
    return listener is not None and bool(listener.signal)


def stop_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
