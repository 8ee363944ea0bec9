"""Adds one unit vector for each row to the outputs of a text encoder."""

import numpy as np
import onnx_ir

from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.surgery.editing import Editor
from onward.frontend.imported.surgery.head import main_output, pooled, shape_of

EMBEDDING = "sentence_embedding"


def with_embedding(file: Analysis, *, from_first_token: bool) -> onnx_ir.Model:
    """Averages the tokens that are not padding, or takes the first."""
    shape, editor = shape_of(file, main_output(file.graph)), Editor(file.model)
    states = main_output(editor.graph)
    dtype = np.dtype(np.float32) if states.dtype is None else states.dtype.numpy()
    if from_first_token and len(shape) == 3:
        vectors = editor.node(
            "Gather", [states, editor.weight("head.first", np.array(0))], "head.pooled", axis=1
        )
    else:
        vectors = pooled(editor, states, shape, 0, len(shape) - 1, dtype)
    unit = editor.node("LpNormalization", [vectors], EMBEDDING, axis=1)
    unit.dtype = onnx_ir.DataType.from_numpy(dtype)
    unit.shape = onnx_ir.Shape([(file.inputs[0].shape or [None])[0], shape[-1]])
    editor.graph.outputs.append(unit)
    return editor.finish()
