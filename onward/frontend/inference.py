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
from onward.runtime import count_threads, current_world, exclusive

_JIT = "_jit"  # a slot of Module


def jit_for(model: Module, choice: BackendChoice) -> Jit:
    """It does not keep the model alive, so the model may hold it."""
    reference = weakref.ref(model)

    def alive() -> Module:
        if (module := reference()) is None:
            raise ReferenceError
        return module

    return Jit(choice, lambda: Fingerprint(alive()), lambda: state_names(alive()))


def call_as_trained(model: Module, choice: BackendChoice) -> None:
    """From now on, the model and its layers are called on the device, target and threads of a trainer."""
    for _, module in model.named_modules():
        object.__setattr__(module, _JIT, jit_for(module, choice))


def _jit_of(model: Module) -> Jit:
    if not hasattr(model, _JIT):
        world = current_world()
        device = find_device("auto", world.local_rank, world.local_size)
        choice = BackendChoice(None, device, count_threads(None, world.cores), quiet=True)
        object.__setattr__(model, _JIT, jit_for(model, choice))
    jit: Jit = getattr(model, _JIT)
    return jit


def infer(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    by_name = len(given) == 1 and isinstance(given.get(0), Mapping)
    inputs = host_inputs(model, given[0] if by_name else given)
    types = types_of(inputs)
    with exclusive():
        return _jit_of(model)(tuple(types.items()), partial(call_traced, model, types), list(inputs.values()))
