"""Losses over several targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.errors import DataError
from onward.frontend.jit.outputs import tensors_in


@dataclass(frozen=True, eq=False)
class LossPerTarget:
    """A loss for each target, by position or by name. Each is a named term."""

    losses: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

    def __call__(self, output: Any, target: Any) -> dict[str, Any]:
        return {name: loss(y, wanted) for name, (loss, y, wanted) in self.matched(output, target).items()}

    def matched(self, output: Any, target: Any) -> dict[str, tuple[Any, Any, Any]]:
        pairs = paired(output, target)
        if isinstance(self.losses, Mapping) and self.losses.keys() == pairs.keys():
            return {name: (self.losses[name], *pair) for name, pair in pairs.items()}
        if isinstance(self.losses, Mapping) or len(self.losses) != len(pairs):
            raise DataError(f"Give one loss for each of the targets, which are {', '.join(pairs)}.")
        return {name: (loss, *pair) for loss, (name, pair) in zip(self.losses, pairs.items(), strict=True)}


def paired(output: Any, target: Any) -> dict[str, tuple[Any, Any]]:
    """Each target with the output of its name or position, by the output's name."""
    outputs = tensors_in(output)
    if isinstance(target, Mapping) and target.keys() <= outputs.keys():
        return {name: (outputs[name], wanted) for name, wanted in target.items()}
    if isinstance(target, tuple) and len(target) == len(outputs):
        return {name: (y, wanted) for (name, y), wanted in zip(outputs.items(), target, strict=True)}
    count = len(target) if isinstance(target, tuple) else 1
    given = (
        f"the targets {', '.join(map(str, target))}" if isinstance(target, Mapping) else f"{count} target(s)"
    )
    raise DataError(
        f"The model gives {', '.join(outputs)}, but the data has {given}. Give a tuple with a target for "
        "each output, a dict by the outputs' names, or a loss function of your own."
    )
