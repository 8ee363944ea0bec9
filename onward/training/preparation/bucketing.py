"""Decides whether a text model may be spared the padding of its rows."""

import numpy as np

from onward.backends import BackendChoice
from onward.data import Samples, batches
from onward.data.language.lengths import Bucketing, used_lengths
from onward.errors import OnwardError
from onward.frontend.inference import jit_for
from onward.frontend.inputs import call_traced, inputs_of, types_of
from onward.frontend.losses.base import float_tensors
from onward.frontend.nn.module import Module
from onward.ir import Array
from onward.runtime import CPU

_WORTH_IT = 0.75  # of the tokens are real, at most
_ROWS_AT_ONCE = 4096


def bucketed(samples: Samples, model: Module) -> Samples:
    """The same rows in batches without most of their padding, if the model's answer does not depend on it."""
    first = samples.take([0])
    name = next((name for name in first.inputs if "mask" in name.lower()), None)
    if name is None or len({array.shape for array in first.inputs.values()}) > 1:
        return samples
    lengths = np.concatenate([used_lengths(batch.inputs[name]) for batch in batches(samples, _ROWS_AT_ONCE)])
    if lengths.mean() > _WORTH_IT * first.inputs[name].shape[-1]:
        return samples
    bucketing = Bucketing(name, cuts_target=np.shape(first.target) == first.inputs[name].shape)
    shortest = samples.take([lengths.argmin()])
    try:
        whole, cut = (_answer(model, batch.inputs) for batch in (shortest, bucketing(shortest)))
    except OnwardError:  # the file fixes its length
        return samples
    if bucketing.cuts_target:
        whole, cut = whole[:, : lengths.min()], cut[:, : lengths.min()]

    is_alike = whole.shape == cut.shape and np.abs(whole - cut).max() <= 1e-3 * np.abs(whole).max()
    return samples.with_batching(bucketing, lengths) if is_alike else samples


def _answer(model: Module, x: dict[str, Array]) -> Array:
    inputs, jit = inputs_of(model, x), jit_for(model, BackendChoice("portable", CPU, 1))
    types = types_of(inputs)
    compiled = jit.compile(lambda trace: float_tensors(call_traced(model, types, trace))[0])
    answer: Array = compiled(list(inputs.values()))
    return answer
