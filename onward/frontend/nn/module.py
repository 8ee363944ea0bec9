"""The base of all layers and models."""

# ruff: noqa: SLF001 (this file calls the hooks of its own class)

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike

from onward.errors import OnwardError, ShapeError
from onward.frontend import revision
from onward.frontend.blame import locate
from onward.frontend.nn.describing import describe, missing_attribute
from onward.frontend.state import Parameter, State
from onward.frontend.tensor import Tensor, as_array, as_value
from onward.frontend.trace import active_trace
from onward.ir import Array, Shape, scope
from onward.runtime import exclusive


class Saved(Protocol):
    """An entry of a state dict: a `State`, or a weight that is computed from several."""

    @property
    def shape(self) -> Shape: ...
    def numpy(self) -> Array: ...
    def assign(self, new: ArrayLike) -> None: ...


class Module:
    """Finds its layers and weights among its attributes, also inside lists, tuples and dicts."""

    # What `model(x)` has compiled lies outside `vars`, so that copying a model copies no session.
    __slots__ = ("__dict__", "__weakref__", "_jit")
    _frozen = False
    _revision = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise OnwardError(f"{type(self).__name__} has no `forward` method. Define one.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """On tensors, part of a `forward`. On arrays, inference: arrays come back."""
        trace = active_trace()
        if trace is None:
            from onward.frontend import inference  # it imports this module

            return inference.infer(self, args, kwargs)
        name = trace.layer_names.get(id(self), "")
        try:
            with scope(name):
                return self.forward(*map(_lifted, args), **{k: _lifted(v) for k, v in kwargs.items()})
        except OnwardError as error:
            kind = type(self).__name__
            locate(error, f"layer {name!r} ({kind})" if name else kind)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        vars(self)["_revision"] = revision.tick_code()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self)["_revision"] = revision.tick_code()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name):
            if hasattr(type(self), name):  # a property has failed, and its own error says why
                return object.__getattribute__(self, name)
            raise missing_attribute(self, name)

    def __repr__(self) -> str:
        layers = [(name, member) for name, member in self._members() if isinstance(member, Module)]
        return describe(self, layers)

    @property
    def training(self) -> bool:
        """True inside a training step, unless this layer is frozen."""
        trace = active_trace()
        return trace is not None and trace.training and not self._frozen

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        yield "", self
        yield from ((name, member) for name, member in _walk(self) if isinstance(member, Module))

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first name."""
        return ((name, s) for s, name in state_names(self).items() if isinstance(s, Parameter))

    def state_dict(self) -> dict[str, Array]:
        """Copies of all parameters and buffers."""
        with exclusive():
            return {name: state.numpy() for name, state in self._saved()}

    def load_state_dict(self, arrays: Mapping[str, ArrayLike], *, strict: bool = True) -> None:
        """Changes nothing unless everything fits. Without `strict`, missing and extra names are let pass."""
        saved = dict(self._saved())
        # The parts of a computed weight are taken too, and after it.
        states = saved | {name: state for name, state in named_state(self) if name not in saved}
        given = {name: as_array(arrays[name]) for name in states if name in arrays}
        missing, unknown = saved.keys() - given.keys(), arrays.keys() - states.keys()
        if strict and (missing or unknown):
            raise OnwardError(
                f"The weights do not match the model. Missing: {listed(missing)}. "
                f"Not in the model: {listed(unknown)}. Pass strict=False to load those that match."
            )
        for name, array in given.items():
            if array.shape != states[name].shape:
                raise ShapeError(f"{name!r} is {list(states[name].shape)} here, not {list(array.shape)}.")
            if array.dtype.kind in "OUSc":
                raise OnwardError(f"{name!r} must hold real numbers, not {array.dtype}.")
        with exclusive():
            for name, array in given.items():
                states[name].assign(array)

    def freeze(self, pattern: str = "*") -> Self:
        """Stops training the weights and layers whose names match a glob. Such layers run as in inference."""
        return self._set_frozen(pattern, frozen=True)

    def unfreeze(self, pattern: str = "*") -> Self:
        return self._set_frozen(pattern, frozen=False)

    def train_only(self, pattern: str, *more: str) -> Self:
        """Freezes everything but what matches one of the globs."""
        for each in (pattern, *more):  # so that a glob that matches nothing leaves the rest unfrozen
            self.unfreeze(each)
        self.freeze()
        for each in (pattern, *more):
            self.unfreeze(each)
        return self

    def _set_frozen(self, pattern: str, *, frozen: bool) -> Self:
        if not self._freeze_matching(pattern, "", frozen=frozen):
            names = listed(name for name, _ in named_state(self))
            raise OnwardError(f"No weight or layer matches {pattern!r}. The weights are: {names}.")
        return self

    def _freeze_matching(self, pattern: str, prefix: str, *, frozen: bool) -> bool:
        """Returns whether anything matched. `prefix` is this module's own name and a dot."""
        found = False
        for name, member in self._members():
            whole = matches(prefix + name, pattern)
            if isinstance(member, Module):
                found |= member._freeze_matching("*" if whole else pattern, f"{prefix}{name}.", frozen=frozen)
            elif whole:
                member.frozen = frozen
            found |= whole
        weights = [member for _, member in self._members() if isinstance(member, State)]
        if matches(prefix, pattern) or (found and weights and all(w.frozen == frozen for w in weights)):
            vars(self)["_frozen"] = frozen  # which outdates no program
            revision.tick()
        return found or pattern == "*"

    def _frozen_layers(self) -> Hashable:
        """What is frozen in this module itself, apart from state."""
        return self._frozen

    def _members(self) -> Iterator[tuple[str, Module | State]]:
        """The layers and the state that this module holds itself."""
        for name, held in vars(self).items():
            yield from _held(name, held)

    def _saved(self) -> Iterator[tuple[str, Saved]]:
        for name, member in self._members():
            if isinstance(member, Module):
                yield from ((f"{name}.{inner}", found) for inner, found in member._saved())
            else:
                yield name, member

    def _as_file(self) -> onnx_ir.Model | None:
        """The file that this module was imported from, as a new model with the current weights."""
        return None

    def _input_names(self) -> list[str]:
        """The names of the inputs that can be given by position."""
        parameters = inspect.signature(self.forward).parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def _host_inputs(self, inputs: Mapping[int | str, Any]) -> dict[int | str, Array]:
        """Turns what the user passed into the arrays that are fed to the graph."""
        return {key: as_array(given) for key, given in inputs.items()}

    def _takes_raw_data(self) -> bool:
        """Whether the model itself encodes text, or fills in what is missing."""
        return False

    def _host_target(self, target: Any) -> Array:
        """Turns what the user passed into the array that the loss sees."""
        return as_array(target)


# A user's subclass may take any plain name, so the rest of Onward reaches a module through functions.


def members_of(module: Module) -> Iterator[tuple[str, Module | State]]:
    return module._members()


def frozen_layers(module: Module) -> Hashable:
    return module._frozen_layers()


def revision_of(module: Module) -> int:
    """Changes with each assignment to the module."""
    return module._revision


def named_state(module: Module) -> Iterator[tuple[str, State]]:
    """Every parameter and buffer, under each of its names."""
    for name, member in _walk(module):
        if isinstance(member, State):
            yield name, member


def state_names(module: Module) -> dict[State, str]:
    """The first name of each parameter and buffer."""
    names: dict[State, str] = {}
    for name, state in named_state(module):
        names.setdefault(state, name)
    return names


def saved_state(module: Module) -> Iterator[tuple[str, Saved]]:
    """The entries of the state dict, without copying them."""
    return module._saved()


def as_file(module: Module) -> onnx_ir.Model | None:
    return module._as_file()


def input_names(module: Module) -> list[str]:
    return module._input_names()


def host_inputs(module: Module, inputs: Mapping[int | str, Any]) -> dict[int | str, Array]:
    return module._host_inputs(inputs)


def host_target(module: Module, target: Any) -> Array:
    return module._host_target(target)


def takes_raw_data(module: Module) -> bool:
    return module._takes_raw_data()


def _walk(module: Module) -> Iterator[tuple[str, Module | State]]:
    for name, member in module._members():
        yield name, member
        if isinstance(member, Module):
            yield from ((f"{name}.{inner}", found) for inner, found in _walk(member))


def matches(name: str, pattern: str) -> bool:
    """A name that holds glob characters, as exporters write them, also matches itself."""
    return name == pattern or fnmatchcase(name, pattern)


def _held(name: str, held: object) -> Iterator[tuple[str, Module | State]]:
    if isinstance(held, Module | State):
        yield name, held
    elif isinstance(held, list | tuple | dict):
        for key, item in held.items() if isinstance(held, dict) else enumerate(held):
            yield from _held(f"{name}.{key}", item)


def _lifted(argument: Any) -> Any:
    return Tensor(as_value(argument)) if isinstance(argument, np.ndarray) else argument


def listed(names: Any, most: int = 12) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return (", ".join(ordered[:most]) or "none") + rest
