"""Calling a module on arrays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onward.frontend.cache import CompiledCache
from onward.frontend.compiler import Compiled, prepared
from onward.frontend.eager import EagerTrace, Kernels
from onward.frontend.inputs import Inputs, InputTypes, call_traced, map_tensors, tensors_in, types_of
from onward.frontend.trace import NeedsDataError, Trace, unused_name
from onward.runtime import CPU, count_threads, exclusive

if TYPE_CHECKING:
    from onward.frontend.nn.module import Module

Predictor = Callable[[Inputs], Any]


def infer(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    by_name = len(given) == 1 and isinstance(given.get(0), Mapping)
    inputs = model._host_inputs(given[0] if by_name else given)
    types = types_of(inputs)
    with exclusive():
        if not hasattr(model, "_predictors"):
            alive = weakref.proxy(model)
            object.__setattr__(model, "_predictors", CompiledCache(lambda: alive._fingerprint()))
        return model._predictors.get(tuple(types.items()), lambda: _compile(model, types))(inputs)


def _compile(model: Module, types: InputTypes) -> Predictor:
    with Trace().active() as trace:
        try:
            output = call_traced(model, types, trace)
        except NeedsDataError:
            return partial(_run_eagerly, weakref.ref(model), Kernels(count_threads(None)))
        tensors = tensors_in(output)
        labels = {name: unused_name(f"result.{i}", trace.feeds) for i, name in enumerate(tensors)}
        outputs = prepared(trace, {labels[name]: tensor.value for name, tensor in tensors.items()})
    compiled = Compiled(trace, outputs, model._state_names(), CPU, count_threads(None))

    def predict(inputs: Inputs) -> Any:
        arrays = compiled(list(inputs.values()))
        return map_tensors(lambda name, _: arrays[labels[name]], output)

    return predict


def _run_eagerly(reference: weakref.ref[Module], kernels: Kernels, inputs: Inputs) -> Any:
    """For a `forward` that branches on its data."""
    model = reference()
    assert model is not None
    with EagerTrace(list(inputs.values()), kernels).active() as trace:
        return map_tensors(lambda _, tensor: tensor.numpy(), call_traced(model, types_of(inputs), trace))
