"""Checks that the ranks run the same job, and gives them one state to start from."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from onward.errors import OnwardError
from onward.frontend.nn.module import Module, state_names
from onward.frontend.optim import Optimizer
from onward.frontend.state import State
from onward.ir import TensorType
from onward.runtime import World

_SAME_JOB = "Every rank must run the same script with the same model, data and settings."


def require_same(world: World, facts: Mapping[str, Any]) -> None:
    """Raises on all ranks, with the first fact on which one differs from rank 0. Facts are JSON."""
    if world.world_size == 1 or len(set(world.share(checksum(facts)))) == 1:
        return
    first, *others = world.share(dict(facts))
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise OnwardError(
                    f"The ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, and rank {rank} "
                    f"has {theirs.get(name, 'none')}. {_SAME_JOB}"
                )


def checksum(facts: object) -> int:
    return zlib.crc32(repr(facts).encode(errors="replace"))


def model_facts(model: Module) -> dict[str, str]:
    facts = {
        f"the weight {name!r}": f"{TensorType(state.dtype, state.shape)}{', frozen' if state.frozen else ''}"
        for state, name in state_names(model).items()
    }
    return facts | {f"the layer {name!r}": type(layer).__name__ for name, layer in model.named_modules()}


def optimizer_facts(optimizer: Optimizer) -> dict[str, str]:
    settings = {
        f"the optimizer's {name}": repr(value)
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float | tuple | None) and not name.startswith("_")
    }
    return {"the optimizer": type(optimizer).__name__} | settings


def take_from_rank_zero(world: World, states: Iterable[State]) -> None:
    for state in states:
        array = world.broadcast(state.numpy())
        if world.global_rank:
            state.assign(array)
