"""What goes into a model, from Python's structures to a graph's feeds."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from onward.errors import DataError
from onward.frontend.nn.module import Module, host_inputs, input_names
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Array, DType, Shape, TensorType, constant, type_of
from onward.ir.types import BOOL


class Flag(NamedTuple):
    """An input of one boolean, such as `use_cache_branch`. Each of its values gets a program of its own."""

    dtype: DType
    shape: Shape
    is_set: bool


# An input's key is its position or its name.
Inputs = dict[int | str, Array]
InputTypes = Mapping[int | str, TensorType | Flag]

# The inputs that each model saw last, so that an export needs no example.
last_seen: WeakKeyDictionary[Module, InputTypes] = WeakKeyDictionary()


def inputs_of(model: Module, x: Any) -> Inputs:
    """`x` is an array, a tuple of arrays, or a dict of arrays by input name."""
    if isinstance(x, tuple):
        return host_inputs(model, dict(enumerate(x)))
    if isinstance(x, Mapping):
        # Data sets call their only input "x", whatever the model calls it.
        return host_inputs(model, {0: x["x"]} if x.keys() == {"x"} else x)
    return host_inputs(model, {0: x})


def count_rows(inputs: Inputs) -> int:
    first = next((array for array in inputs.values() if array.ndim and not is_flag(array)), None)
    return 1 if first is None else len(first) if first.size else 0


def is_flag(array: Array) -> bool:
    return array.size == 1 and array.dtype == BOOL


def types_of(inputs: Inputs) -> InputTypes:
    """Equal for the inputs that one program can run."""
    return {key: Flag(*type_of(a), a.item()) if is_flag(a) else type_of(a) for key, a in inputs.items()}


def call_traced(model: Module, types: InputTypes, trace: Trace) -> Any:
    """Runs `forward` on new feeds of the active trace, which come in the order of `types`."""
    names = input_names(model)
    args, kwargs = [], {}
    for key, type_ in types.items():
        if type_.dtype.kind in "OUSMmc":
            raise DataError(f"Input {key!r} holds {type_.dtype}. Give an array of integers or floats.")
        if isinstance(key, str):
            kwargs[key] = _fed(trace, key, type_)
        else:
            args.append(_fed(trace, names[key] if key < len(names) else f"input{key}", type_))
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise DataError(f"The model takes the inputs {', '.join(names)}: {error}.") from None
    trace.layer_names = {id(layer): name for name, layer in reversed(list(model.named_modules()))}
    output = model(*args, **kwargs)
    if not trace.exporting:
        last_seen[model] = types
    return output


def _fed(trace: Trace, name: str, type_: TensorType | Flag) -> Tensor:
    feed = trace.feed(name, TensorType(type_.dtype, type_.shape))
    is_known = isinstance(type_, Flag) and not trace.keeps_flags
    return Tensor(constant(np.full(type_.shape, type_[-1])) if is_known else feed)
