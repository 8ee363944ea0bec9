"""Traces a file on dummy inputs, to learn the shapes of its tensors before there is any data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import onnx_ir
from onnx_ir.passes.common import ShapeInferencePass

from onward.errors import OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.files.tensors import clone
from onward.frontend.imported.interface import Port
from onward.frontend.imported.replay import Replay, on_placeholders
from onward.frontend.trace import Mode
from onward.ir import Array, Value, type_of

# A batch size that no other axis is likely to have.
ROWS = 3
# For the other dynamic axes: a short text, a common image, small sizes, and a second of audio.
SIZES = (32, 224, 8, 1, 16000)


def probes(file: Analysis, rows: int = ROWS, shapes: Mapping[str, Sequence[int]] = {}) -> Iterator[Replay]:
    """Replays that are ready to run, each with other sizes for the dynamic axes that `shapes` leaves open."""
    # A state input may fix the batch that the other inputs leave open.
    fixed = [size for port in file.inputs for size in (port.shape or ())[:2] if isinstance(size, int)]
    has_open_batch = any(port.shape and not isinstance(port.shape[0], int) for port in file.inputs)
    batches = dict.fromkeys([rows, *(fixed if len(file.inputs) > 1 and has_open_batch else ())])
    for batch, size in product(batches, SIZES if file.has_dynamic_axes else SIZES[:1]):
        try:
            arrays = file.host_inputs(_dummy_inputs(file, batch, size, shapes))
        except OnwardError:
            continue
        types = {file.feeds[name]: type_of(array) for name, array in arrays.items()}
        # A probe is never compiled, so its literals copy nothing, and any of them may decide a shape.
        yield on_placeholders(file, types, mode=Mode(baked_bytes=math.inf))


def probed(file: Analysis) -> dict[onnx_ir.Value, Value]:
    """Empty if the file takes none of the sizes that were tried."""
    for replay in probes(file):
        with suppress(OnwardError):
            replay.run()
            return replay.values
    return {}


def declare_outputs(file: Analysis) -> None:
    """Gives a type and a shape to the outputs of a graph that was just cut; a valid file needs them."""
    outputs = file.original.graph.outputs
    if any(value.type is None or value.shape is None for value in outputs):
        inferred = ShapeInferencePass(check_type=False, strict_mode=False)(clone(file.model)).model
        for value, known in zip(outputs, inferred.graph.outputs, strict=True):
            value.type, value.shape = known.type, known.shape
    values = probed(file) if any(value.type is None or value.shape is None for value in outputs) else {}
    for value, flat in zip(outputs, file.graph.outputs, strict=True):
        if flat in values:
            value.type = value.type or onnx_ir.TensorType(onnx_ir.DataType.from_numpy(values[flat].dtype))
            value.shape = onnx_ir.Shape([None] * values[flat].ndim) if value.shape is None else value.shape


def _dummy_inputs(
    file: Analysis, rows: int, size: int, shapes: Mapping[str, Sequence[int]]
) -> dict[int | str, Array]:
    known: dict[object, int] = {port.shape[0]: rows for port in file.inputs if port.shape}
    for port in file.inputs:
        known |= dict(zip(port.shape or (), shapes.get(port.name, ()), strict=False))
    known.pop(None, None)

    def size_of(dim: object, axis: int) -> int:
        """A decoder's cache starts empty, so that its mask is as long as its tokens."""
        is_cache = axis and "past" in str(dim) and "+" not in str(dim)
        return known.get(dim, 0 if is_cache else size if axis else rows)

    def array(port: Port) -> Array:
        sizes = [
            dim if isinstance(dim, int) else size_of(dim, axis) for axis, dim in enumerate(port.shape or ())
        ]
        shape = shapes.get(port.name, sizes)
        element = np.array("a") if port.dtype == "string" else np.zeros((), file.dtypes[port.name])
        return np.broadcast_to(element, shape)

    typed = (port for port in file.inputs if port.dtype == "string" or port.name in file.dtypes)
    return {port.name: array(port) for port in typed if port.shape is not None or port.name in shapes}
