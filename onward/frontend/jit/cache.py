"""A bounded cache of what was compiled from a model."""

# ruff: noqa: SLF001 (caches refresh each other)

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

from onward.errors import OnwardWarning
from onward.frontend import revision
from onward.frontend.jit.compiled import Compiled
from onward.ir.garbage import collecting_rarely
from onward.runtime import exclusive, explaining_out_of_memory

CAPACITY = 32
_RECOMPILES_BEFORE_WARNING = 20


class Fingerprint(Protocol):
    """The Python values that a trace may have baked in. It equals a later one if none has changed."""

    def is_current(self) -> bool: ...
    def frozen_parts(self) -> Hashable: ...


@dataclass
class _Entry:
    compiled: Compiled | None  # None for a function that branches on its data
    checked_at: int


_caches: "WeakSet[CompiledCache]" = WeakSet()


class CompiledCache:
    """Keeps the programs that were used last, and drops all of them when the fingerprint changes.

    What is frozen is part of the key, so freezing and unfreezing in turn compiles each form once.
    """

    def __init__(self, fingerprint: Callable[[], Fingerprint]) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._take_fingerprint = fingerprint
        self._fingerprint: Fingerprint | None = None
        self._frozen_parts: Hashable = None
        self._code_at = self._frozen_at = -1
        self._recompiles = 0  # since an entry was last used again

    def __len__(self) -> int:
        return len(self._entries)

    def values(self) -> list[Compiled | None]:
        return [entry.compiled for entry in self._entries.values()]

    def clear(self) -> None:
        self._entries.clear()
        self._fingerprint = None

    def watcher(self) -> Callable[[], bool]:
        """A quick test of whether what `get` has just returned is still up to date."""
        taken, checked_at = self._fingerprint, self._frozen_at
        assert taken is not None
        return lambda: checked_at == revision.now and taken is self._fingerprint and taken.is_current()

    def get(self, key: Hashable, compile_: Callable[[], Compiled | None]) -> Compiled | None:
        with exclusive():
            if not self._is_current() and self._refresh() and self._entries:
                self._entries.clear()
                self._count_recompile()
            entry = self._entries.pop((key, self._frozen_key()), None)
            if (
                entry
                and entry.checked_at != revision.now
                and entry.compiled
                and not entry.compiled.is_current()
            ):
                entry = None
                self._count_recompile()
            elif entry:
                self._recompiles = 0
            if entry is None and len(self._entries) == CAPACITY:
                self._entries.popitem(last=False)
            compiled = entry.compiled if entry else self._compile(compile_)
            self._entries[key, self._frozen_key()] = _Entry(compiled, self._frozen_at)
            return compiled

    def _is_current(self) -> bool:
        return self._code_at == revision.code and bool(self._fingerprint and self._fingerprint.is_current())

    def _refresh(self) -> bool:
        """Takes a new fingerprint, and returns whether it differs."""
        earlier = self._fingerprint
        self._code_at, self._fingerprint, self._frozen_at = revision.code, self._take_fingerprint(), -1
        return earlier != self._fingerprint

    def _frozen_key(self) -> Hashable:
        if self._frozen_at != revision.now and self._fingerprint:
            self._frozen_at, self._frozen_parts = revision.now, self._fingerprint.frozen_parts()
        return self._frozen_parts

    def _compile(self, compile_: Callable[[], Compiled | None]) -> Compiled | None:
        """What a `forward` changes itself, such as a count of its calls, outdates nothing.

        Otherwise a trainer and the model's own calls would make each other compile again without end.
        """
        others = [cache for cache in _caches if cache is not self and cache._is_current()]
        with collecting_rarely(), explaining_out_of_memory():
            compiled = compile_()
        for cache in others:
            if cache._code_at == revision.code and not cache._is_current():
                with suppress(ReferenceError):  # its model is gone
                    cache._refresh()
        self._refresh()
        _caches.add(self)
        return compiled

    def _count_recompile(self) -> None:
        self._recompiles += 1
        if self._recompiles == _RECOMPILES_BEFORE_WARNING:
            warnings.warn(
                "Every call compiles the model again, because a Python value that it or the loss reads "
                "keeps changing. Hold such a number in an `nn.Buffer`, and `assign` to that.",
                OnwardWarning,
                stacklevel=3,
            )
