"""A bounded cache of what was compiled from a model."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from onward.errors import OnwardWarning
from onward.frontend import revision
from onward.ir.garbage import collecting_rarely
from onward.runtime import exclusive, explaining_out_of_memory

CAPACITY = 32
_RECOMPILES_BEFORE_WARNING = 20

_Compiled = TypeVar("_Compiled")


class Fingerprint(Protocol):
    """What a trace may have baked into a program. It equals a later one if none of that has changed."""

    def is_current(self) -> bool: ...


_caches: WeakSet[CompiledCache[Any]] = WeakSet()


class CompiledCache(Generic[_Compiled]):
    """Keeps the entries that were used last, and drops all of them when `fingerprint` changes."""

    def __init__(self, fingerprint: Callable[[], Fingerprint]) -> None:
        self._entries: OrderedDict[Hashable, _Compiled] = OrderedDict()
        self._take_fingerprint = fingerprint
        self._fingerprint: Fingerprint | None = None
        self._checked_at = -1
        self._recompiles = 0  # since an entry was last used again

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()
        self._fingerprint = None

    def values(self) -> list[_Compiled]:
        return list(self._entries.values())

    def watcher(self) -> Callable[[], bool]:
        """A quick test of whether what `get` has just returned is still up to date."""
        taken, checked_at = self._fingerprint, self._checked_at
        assert taken is not None
        return lambda: checked_at == revision.now and taken is self._fingerprint and taken.is_current()

    def get(self, key: Hashable, compile_: Callable[[], _Compiled]) -> _Compiled:
        with exclusive():
            if not self._is_current():
                self._drop_outdated()
            if key in self._entries:
                self._entries.move_to_end(key)
                self._recompiles = 0
            else:
                if len(self._entries) == CAPACITY:
                    self._entries.popitem(last=False)
                self._entries[key] = self._compile(compile_)
            return self._entries[key]

    def _is_current(self) -> bool:
        return self._checked_at == revision.now and bool(self._fingerprint and self._fingerprint.is_current())

    def _compile(self, compile_: Callable[[], _Compiled]) -> _Compiled:
        """What a `forward` changes itself, such as a count of its calls, outdates nothing.

        Otherwise a trainer and the model's own calls would make each other compile again without end.
        """
        others = [cache for cache in _caches if cache is not self and cache._is_current()]
        with collecting_rarely(), explaining_out_of_memory():
            compiled = compile_()
        for cache in others:
            if cache._checked_at == revision.now and not cache._is_current():
                with suppress(ReferenceError):  # its model is gone
                    cache._fingerprint = cache._take_fingerprint()
        self._checked_at, self._fingerprint = revision.now, self._take_fingerprint()
        _caches.add(self)
        return compiled

    def _drop_outdated(self) -> None:
        earlier = self._fingerprint
        self._checked_at, self._fingerprint = revision.now, self._take_fingerprint()
        if self._entries and earlier != self._fingerprint:
            self._entries.clear()
            self._recompiles += 1
            if self._recompiles == _RECOMPILES_BEFORE_WARNING:
                warnings.warn(
                    "Every call compiles the model again, because a Python value that it or the loss reads "
                    "keeps changing. Hold such a number in an `nn.Buffer`, and `assign` to that.",
                    OnwardWarning,
                    stacklevel=3,
                )
