"""The Python values that a trace may have baked into a program, and whether any has changed since.

Assigning to a module ticks `revision`. Lists, dicts, arrays, closures, globals and plain objects
tell nobody when they change, so they are looked at before every run. To keep that cheap, and to spare
recompiles for what no trace reads, an attribute or a global counts only if reachable code names it.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial, partialmethod
from operator import call, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np

from onward.frontend.nn.module import Module, frozen_layers, members_of, revision_of
from onward.frontend.state import State
from onward.frontend.tensor import Tensor

# Of anything larger, only the size is watched.
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 20
_CALLED_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__")
_LIBRARIES = sys.stdlib_module_names | {"onward", "numpy", "torch"}
_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)


class Fingerprint:
    """Equal to a later one if all that `model` and `others` can reach has the same value."""

    def __init__(self, model: Module, *others: object) -> None:
        self._values: list[object] = []
        self._states: list[State] = []
        self._modules: list[ref[Module]] = []
        self._reads: list[Callable[[], object]] = []
        self._results: list[object] = []
        self._checks: list[Callable[[], bool]] = []
        self._pending: deque[object] = deque([model, *others])
        # Holding the objects keeps their ids from being used again.
        self._seen: dict[int, object] = {}
        self._names = set(_CALLED_UNNAMED)
        # Each with whether to watch it, and the names that have been looked up in it.
        self._namespaces: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        while self._pending:
            while self._pending:
                self._visit(self._pending.popleft())
            self._follow_names()
        del self._seen[id(model)], self._namespaces  # a model must not keep itself alive

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._values == other._values

    def is_current(self) -> bool:
        """Quick, and blind to what ticks `revision`. If false, a new fingerprint may still be equal."""
        if self._reads and not all(map(is_, map(call, self._reads), self._results)):
            return False
        return not self._checks or all(map(call, self._checks))

    def frozen_parts(self) -> Hashable:
        """Which weights and layers are frozen now. That is no part of the comparison."""
        layers = (frozen_layers(module) for each in self._modules if (module := each()) is not None)
        return *[state.frozen for state in self._states], *layers

    def _visit(self, item: object) -> None:
        if type(item) is int:  # which may be too long for `repr`
            self._values.append(hex(item))
        elif issubclass(type(item), _SCALARS):
            self._values.append(repr(item))  # which tells 1 from 1.0, and equals itself for NaN
        elif type(item) is tuple:
            self._visit_items(item)
        else:
            self._values.append(id(item))
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                with suppress(ReferenceError, KeyError):  # a dead proxy, or a dict's `__getattr__`
                    self._visit_parts(item)

    def _visit_parts(self, item: Any) -> None:
        if isinstance(item, State):
            self._states.append(item)
        elif isinstance(item, np.ndarray):
            self._visit_array(item)
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += item.__func__, item.__self__
        elif isinstance(item, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, partial | partialmethod):
            self._pending += item.func, item.args, item.keywords
        elif isinstance(item, type):
            self._pending += item.__bases__
            self._add_namespace(vars(item), is_watched=not _in_library(item.__module__))
        elif isinstance(item, ModuleType):
            if not _in_library(item.__name__):
                self._add_namespace(vars(item), is_watched=True)
        elif not isinstance(item, Tensor):
            self._visit_instance(item)

    def _visit_instance(self, item: Any) -> None:
        if isinstance(item, dict):
            self._visit_items(item)
            self._visit_items(item.values())
        elif isinstance(item, _COLLECTIONS):
            self._visit_items(item)
        self._pending.append(type(item))
        is_library = _in_library(type(item).__module__)
        is_frozen = getattr(getattr(type(item), "__dataclass_params__", None), "frozen", False)
        if isinstance(item, Module):
            self._values.append(revision_of(item))
            self._modules.append(ref(item))
            self._pending += (member for _, member in members_of(item))
        if type(item).__dictoffset__:
            # A library's private attributes can hold a whole graph.
            hidden = [name for name in vars(item) if is_library and str(name).startswith("_")]
            hidden += ["_frozen"] if isinstance(item, Module) else []  # `frozen_parts` has it
            self._add_namespace(vars(item), hidden, is_watched=not (is_frozen or isinstance(item, Module)))
        for base in type(item).__mro__:
            if "__slots__" in vars(base) and not _in_library(base.__module__):
                for name, slot in vars(base).items():
                    if isinstance(slot, MemberDescriptorType):
                        self._watch(partial(getattr, item, name, None))

    def _visit_items(self, items: Collection[object]) -> None:
        self._values.append(len(items))
        if len(items) > _MOST_ITEMS:
            self._checks.append(partial(_has_length, items, len(items)))
            return
        held = tuple(items)
        self._pending += held
        if not isinstance(items, tuple | frozenset):
            self._checks.append(lambda: len(items) == len(held) and all(map(is_, items, held)))

    def _visit_array(self, array: np.ndarray[Any, Any]) -> None:
        if array.nbytes <= _MOST_BYTES:
            content = array.tobytes()
            self._values.append(content)
            self._checks.append(lambda: array.tobytes() == content)

    def _visit_function(self, function: FunctionType) -> None:
        names = set(_names_in(function.__code__))
        self._names |= names
        cells = [partial(_content, cell) for cell in function.__closure__ or ()]
        if _in_library(function.__globals__.get("__name__")):
            self._pending += map(call, cells)  # it may wrap the user's
            return
        self._pending += function.__defaults__, function.__kwdefaults__
        if vars(function):
            self._add_namespace(vars(function), is_watched=True)
        named = sorted(names & function.__globals__.keys())
        for read in (*cells, *(partial(function.__globals__.get, name) for name in named)):
            self._watch(read)

    def _add_namespace(
        self, namespace: Mapping[str, Any], hidden: Collection[str] = (), *, is_watched: bool
    ) -> None:
        self._namespaces.append((namespace, is_watched, set(hidden)))
        if is_watched:  # a new name may hide that of a base class
            self._checks.append(partial(_has_length, namespace, len(namespace)))

    def _follow_names(self) -> None:
        for namespace, is_watched, done in self._namespaces:
            for name in sorted((namespace.keys() & self._names) - done):
                done.add(name)
                self._values.append(name)
                if is_watched:
                    self._watch(partial(namespace.get, name))
                else:
                    self._pending.append(namespace[name])

    def _watch(self, read: Callable[[], object]) -> None:
        self._reads.append(read)
        self._results.append(read())
        self._pending.append(self._results[-1])


def _names_in(code: CodeType) -> Iterator[str]:
    """Of globals and attributes. A string may be one too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:
            items = constant if isinstance(constant, tuple) else [constant]
            yield from (item for item in items if isinstance(item, str))


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _content(cell: CellType) -> object:
    with suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents
    return None


def _has_length(items: Collection[object], length: int) -> bool:
    return len(items) == length
