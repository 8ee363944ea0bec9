"""Traces a file on dummy inputs, to learn the shapes of its tensors before there is any data."""

import math
from collections.abc import Iterator
from contextlib import suppress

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
# The sizes to try for the other dynamic axes: a short text, a common image, and small and odd sizes.
SIZES = (32, 224, 8, 1)


def probes(file: Analysis) -> Iterator[Replay]:
    """Replays that are ready to run, each with other sizes for the dynamic axes."""
    for size in SIZES if file.has_dynamic_axes else SIZES[:1]:
        try:
            arrays = file.host_inputs(_dummy_inputs(file, size))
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


def _dummy_inputs(file: Analysis, size: int) -> dict[int | str, Array]:
    batch_names = {port.shape[0] for port in file.inputs if port.shape} - {None}

    def array(port: Port) -> Array:
        shape = [
            dim if isinstance(dim, int) else ROWS if axis == 0 or dim in batch_names else size
            for axis, dim in enumerate(port.shape or ())
        ]
        element = np.array("a") if port.dtype == "string" else np.zeros((), file.dtypes[port.name])
        return np.broadcast_to(element, shape)

    known = (port for port in file.inputs if port.dtype == "string" or port.name in file.dtypes)
    return {port.name: array(port) for port in known if port.shape is not None}
