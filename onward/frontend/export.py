"""Writing a model as a plain inference file."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import onnx_ir

from onward.backends import STANDARD
from onward.errors import OnwardError, OnwardWarning
from onward.frontend.batch_axis import NotUniformError, with_dynamic_batch
from onward.frontend.imported.files.saving import write_model
from onward.frontend.inputs import InputTypes, call_traced, inputs_of, last_seen, types_of
from onward.frontend.jit.outputs import tensors_in
from onward.frontend.nn.module import Module, as_file, state_names
from onward.frontend.trace import EXPORTING, NeedsDataError, Trace, unused_name
from onward.ir import Graph, TensorType, to_model
from onward.runtime import exclusive, explaining_out_of_memory

# Two batch sizes fit a linear function to each constant that depends on the batch. The third checks it.
_PROBED_BATCHES = (5, 7, 12)

# For a model that trains across ranks: gathers the weights, and returns whether this rank writes the file.
before_export: WeakKeyDictionary[Module, Callable[[], bool]] = WeakKeyDictionary()


def export(
    model: Module,
    path: str | os.PathLike[str],
    *,
    example: Any = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the model with its current weights. `example` is an input, for a model that has seen none.

    An imported model keeps its graph. Any other gets a dynamic first axis, `batch`.
    """
    with exclusive(), explaining_out_of_memory():  # so that all weights are those of one step
        if model in before_export and not before_export[model]():
            return
        written = as_file(model) or _traced(model, example)
        written.metadata_props.update(metadata or {})
        write_model(written, path)


def _traced(model: Module, example: Any) -> onnx_ir.Model:
    types = last_seen.get(model) if example is None else types_of(inputs_of(model, example))
    if types is None:
        raise OnwardError("The model has not seen an input yet. Pass one as `example`.")
    try:
        return with_dynamic_batch({rows: _trace(model, _resized(types, rows)) for rows in _PROBED_BATCHES})
    except NeedsDataError:
        raise NeedsDataError(
            "The model's `forward` looks at its data, so it cannot be written as a graph. Use `onward.where` "
            "in place of the branch, or save the weights alone."
        ) from None
    except (OnwardError, NotUniformError) as reason:
        fixed = _trace(model, types)
        message = (
            f"The exported model has a fixed batch size, since it does not trace alike at others: {reason}"
        )
        warnings.warn(message, OnwardWarning, stacklevel=3)
        return fixed


def _resized(types: InputTypes, rows: int) -> InputTypes:
    batch = next((type_.shape[:1] for type_ in types.values() if type_.shape), None)
    return {
        key: TensorType(type_.dtype, (rows, *type_.shape[1:])) if type_.shape[:1] == batch else type_
        for key, type_ in types.items()
    }


def _trace(model: Module, types: InputTypes) -> onnx_ir.Model:
    with Trace(EXPORTING).active() as trace:
        tensors = tensors_in(call_traced(model, types, trace))
        outputs = {unused_name(name, trace.feeds): tensor.value for name, tensor in tensors.items()}
    taken = {*trace.feeds, *outputs}
    names = {trace.reads[s]: unused_name(n, taken) for s, n in state_names(model).items() if s in trace.reads}
    return to_model(STANDARD.expand_own_ops(Graph(trace.feeds, outputs)), names)
