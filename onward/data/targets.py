"""A batch's target: an array, or a tuple or dict of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onward.ir import Array

Target = Any  # what the module's docstring says, or None


def map_arrays(function: Callable[[Array], Any], nested: Any) -> Any:
    """Replaces each array in nested tuples, lists and dicts."""
    if isinstance(nested, np.ndarray):
        return function(nested)
    if isinstance(nested, Mapping):
        return {key: map_arrays(function, item) for key, item in nested.items()}
    if isinstance(nested, tuple | list):
        items = [map_arrays(function, item) for item in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    return nested


def arrays_in(nested: Any) -> list[Array]:
    found: list[Array] = []
    map_arrays(found.append, nested)
    return found
