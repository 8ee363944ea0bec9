"""A module's `repr`, and the hints for users who call a method that only PyTorch's modules have."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import indent

from onward.frontend.state import State

_MODE = "There is no mode to set: `step` and `fit` train, and `evaluate`, `model(x)` and `export` infer."
_PLACE = "The trainer places the model: `Trainer(..., device='cuda', precision='bf16')`."
_HINTS = {
    "parameters": "An optimizer needs none: `optim.SGD(lr=0.1)`. To list them, use `named_parameters()`.",
    "train": _MODE,
    "eval": _MODE,
    **dict.fromkeys(("to", "cuda", "cpu", "half", "bfloat16"), _PLACE),
    "zero_grad": "`Trainer.step` computes fresh gradients and applies them. `accumulate=k` sums k batches.",
    "register_buffer": "Assign one: `self.name = nn.Buffer(array)`.",
    "register_parameter": "Assign one: `self.name = nn.Parameter(array)`.",
    "requires_grad_": "Use `freeze(pattern)` and `unfreeze(pattern)`.",
    **dict.fromkeys(("modules", "children", "named_children"), "Use `named_modules()`."),
}
_NO_VALUE = object()


def missing_attribute(module: object, name: str) -> AttributeError:
    message = f"{type(module).__name__!r} object has no attribute {name!r}"
    return AttributeError(f"{message}. {_HINTS[name]}" if name in _HINTS else message)


def describe(module: object, layers: Sequence[tuple[str, object]]) -> str:
    """The layers as a tree, or else the arguments that differ from their defaults."""
    lines = []
    for text, run in groupby(layers, lambda layer: repr(layer[1])):
        names = [name for name, _ in run]
        # Only a long block is worth folding.
        folded = len(names) > 1 and "\n" in text
        titles = [f"({names[0]} to {names[-1]}): {len(names)} x"] if folded else [f"({n}):" for n in names]
        lines += [f"{title} {text}" for title in titles]
    inside = "\n" + indent("\n".join(lines), "  ") + "\n" if lines else ", ".join(_arguments(module))
    return f"{type(module).__name__}({inside})"


def _arguments(module: object) -> Iterator[str]:
    """Those of the constructor that the module keeps under their own names."""
    for name, parameter in inspect.signature(type(module)).parameters.items():
        value, default = vars(module).get(name, _NO_VALUE), parameter.default
        if isinstance(default, bool) and (value is None or isinstance(value, State)):
            value = value is not None  # as in `bias=False`
        parts = value if isinstance(value, tuple) and not isinstance(default, tuple) else (value,)
        plain = all(isinstance(part, int | float | str | tuple | None) for part in parts)
        if plain and any(part != default for part in parts):
            yield f"{name}={value!r}"
