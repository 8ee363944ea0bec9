"""The tensors in what a traced function returns."""

from collections.abc import Callable, Mapping
from typing import Any

from onward.frontend.tensor import Tensor
from onward.ir import Value


class Unshaped(Tensor):
    """An output whose shape depends on the data. A graph can be compiled as long as nothing reads it."""

    def __init__(self, error: Exception, *, is_float: bool) -> None:
        self._error, self.holds_floats = error, is_float

    @property
    def value(self) -> Value:
        raise self._error


def map_tensors(function: Callable[[str, Tensor], Any], output: Any, name: str = "output") -> Any:
    """Replaces each tensor in nested tuples, lists and dicts. `function` also gets a name for it."""
    if isinstance(output, Tensor):
        return function(name, output)
    if isinstance(output, Mapping):
        prefix = "" if name == "output" else f"{name}."
        return {key: map_tensors(function, item, f"{prefix}{key}") for key, item in output.items()}
    if isinstance(output, tuple | list):
        # The outputs of an imported model have names of their own.
        own = getattr(type(output), "_names", None) if name == "output" else None
        items = [map_tensors(function, x, own[i] if own else f"{name}_{i}") for i, x in enumerate(output)]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    return output


def tensors_in(output: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, output)
    return found
