"""Adds a head, which is pooling and one linear layer, to a model that outputs features."""

import numpy as np
import onnx_ir

from onward.errors import OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import answering_outputs, data_inputs, made_by, operands
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.probing import ROWS, SIZES, probed
from onward.frontend.imported.surgery.cutting import set_outputs
from onward.frontend.imported.surgery.editing import Editor
from onward.frontend.nn.init import uniform
from onward.ir import Array, DType, Shape
from onward.ir.schema import ELEMENTWISE

_CHANNELS_FIRST = ("Conv", "Pool", "BatchNormalization", "InstanceNormalization", "GroupNorm", "Resize")
_LAYOUT_KEEPING = frozenset({*ELEMENTWISE, "Concat", "Dropout", "Pad", "ReduceMean", "Slice"})


def initial_weight(shape: Shape, fan_in: int, dtype: DType) -> Array:
    return uniform(shape, fan_in).numpy().astype(dtype)


def main_output(graph: onnx_ir.Graph) -> onnx_ir.Value:
    """The first floating-point output that the inputs reach; for a ZipMap, the scores that it is made of."""
    for value in answering_outputs(graph):
        if zip_map := made_by(value, "ZipMap"):
            return operands(zip_map)[0]
        if "float" in port_of(value).dtype:
            return value
    raise OnwardError("The model has no floating-point output. Choose a tensor with `outputs=` (--cut).")


def with_added_head(file: Analysis, classes: int) -> onnx_ir.Model:
    shape = _shape_of(file, main_output(file.graph))
    editor = Editor(file.model)
    features = main_output(editor.graph)
    declared = port_of(features).shape
    dtype = np.dtype(np.float32) if features.dtype is None else features.dtype.numpy()
    channel = 1 if len(shape) > 2 and _is_channels_first(main_output(file.graph), file) else len(shape) - 1
    # A recurrent layer may put the sequence first.
    batch = next((axis for axis, size in enumerate(shape[:channel]) if size == _rows(file)), 0)
    pooled = _pooled(editor, features, shape, batch, channel, dtype)
    width = shape[channel]
    weight = editor.weight("head.weight", initial_weight((classes, width), width, dtype))
    bias = editor.weight("head.bias", initial_weight((classes,), width, dtype))
    logits = editor.node("Gemm", [pooled, weight, bias], "logits", transB=1)
    logits.dtype = onnx_ir.DataType.from_numpy(dtype)
    logits.shape = onnx_ir.Shape([declared[batch] if declared else None, classes])
    set_outputs(editor.graph, [logits])
    return editor.finish()


def _rows(file: Analysis) -> int:
    first = next((port.shape[0] for port in file.inputs if port.shape), None)
    return first if isinstance(first, int) else ROWS


def _shape_of(file: Analysis, features: onnx_ir.Value) -> Shape:
    values = probed(file)
    if features not in values:
        raise OnwardError(
            f"The shape of {features.name!r} cannot be worked out, so no head can be added. "
            "`onward inspect` says what is in the way."
        )
    if values[features].ndim < 2:
        raise OnwardError(
            f"{features.name!r} has no axis of features. Choose a tensor with `outputs=` (--cut)."
        )
    return values[features].shape


def _is_channels_first(value: onnx_ir.Value, file: Analysis) -> bool:
    while (node := value.producer()) is not None and node.op_type in _LAYOUT_KEEPING:
        value = next((operand for operand in operands(node) if operand in file.data), operands(node)[0])
    return node is not None and any(word in node.op_type for word in _CHANNELS_FIRST)


def _pooled(
    editor: Editor, x: onnx_ir.Value, shape: Shape, batch: int, channel: int, dtype: DType
) -> onnx_ir.Value:
    axes = [axis for axis in range(len(shape)) if axis not in (batch, channel)]
    if not axes:
        return x
    mask = _attention_mask(editor.graph) if (len(shape), batch, channel) == (3, 0, 2) else None
    if mask is None or not _same_length(mask, shape[1]):
        return editor.mean(x, axes, "head.pooled")
    kept = editor.node("Cast", [mask], "head.mask", to=int(onnx_ir.DataType.from_numpy(dtype)))
    kept = editor.node("Reshape", [kept, editor.weight("head.mask_shape", np.array([0, -1, 1]))], "head.kept")
    total = editor.mean(editor.node("Mul", [x, kept], "head.masked"), axes, "head.total")
    # Avoids dividing by zero in a row of nothing but padding. float16 can just represent it.
    floor = editor.weight("head.epsilon", np.array(1e-7, dtype))
    share = editor.node("Add", [editor.mean(kept, axes, "head.share"), floor], "head.divisor")
    return editor.node("Div", [total, share], "head.pooled")


def _attention_mask(graph: onnx_ir.Graph) -> onnx_ir.Value | None:
    """A mask that is 1 at real tokens. PyTorch's padding masks mean the opposite, and are not taken."""
    masks = (v for v in data_inputs(graph) if "mask" in (name := str(v.name).lower()) and "pad" not in name)
    return next((mask for mask in masks if mask.shape is not None and len(mask.shape) == 2), None)


def _same_length(mask: onnx_ir.Value, length: int) -> bool:
    declared = (port_of(mask).shape or (None, None))[1]
    return declared == length if isinstance(declared, int) else length in SIZES
