"""Calling a module on arrays."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from onward.backends import BackendChoice, find_device
from onward.frontend.inputs import call_traced, types_of
from onward.frontend.jit import Jit
from onward.frontend.jit.fingerprint import Fingerprint
from onward.frontend.nn.module import Module, host_inputs, state_names
from onward.runtime import count_threads, current_world


def jit_for(model: Module, choice: BackendChoice) -> Jit:
    """It does not keep the model alive, so the model may hold it."""
    alive: Any = weakref.ref(model)
    return Jit(choice, lambda: Fingerprint(alive()), lambda: state_names(alive()))


def default_choice() -> BackendChoice:
    world = current_world()
    device = find_device("auto", world.local_rank, world.local_size)
    return BackendChoice(None, device, count_threads(None, world.cores), quiet=True)


def infer(jit: Jit, model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    by_name = len(given) == 1 and isinstance(given.get(0), Mapping)
    inputs = host_inputs(model, given[0] if by_name else given)
    types = types_of(inputs)
    return jit(tuple(types.items()), partial(call_traced, model, types), list(inputs.values()))
