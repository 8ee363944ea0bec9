"""A new head: the last layer is replaced, or pooling and one linear layer are added to the features."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir.convenience import get_const_tensor

from onward.errors import OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import (
    answering_outputs,
    data_inputs,
    downstream,
    label_of,
    live_nodes,
    made_by,
    operand,
    operands,
)
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.probing import ROWS, SIZES, probed
from onward.frontend.imported.surgery.editing import Editor, set_outputs
from onward.frontend.nn.init import uniform
from onward.ir import Array, DType, Shape, Value
from onward.ir.reading import Reader
from onward.ir.schema import ELEMENTWISE, RESHAPES
from onward.ir.types import FLOAT32

_CHANNELS_FIRST = ("Conv", "Pool", "BatchNormalization", "InstanceNormalization", "GroupNorm", "Resize")
_LAYOUT_KEEPING = frozenset(
    {
        *ELEMENTWISE,
        "QuantizeLinear",
        "DequantizeLinear",
        "QLinearAdd",
        "Concat",
        "Dropout",
        "Pad",
        "ReduceMean",
        "Slice",
    }
)
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
_ACTIVATIONS = ("Log", "LogSoftmax", "Normalizer", "Sigmoid", "Softmax")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
# What may lie between the last layer and the output.
TAIL = frozenset(
    {*RESHAPES, *_POOLS, *_ACTIVATIONS, "BatchNormalization", "Cast", "Dropout", "Identity"}
    | {"Resize", "Transpose", "Upsample", *_ROUNDING}
)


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
    shape = shape_of(file, main_output(file.graph))
    editor = Editor(file.model)
    features = main_output(editor.graph)
    declared = port_of(features).shape
    dtype = np.dtype(np.float32) if features.dtype is None else features.dtype.numpy()
    channel = 1 if len(shape) > 2 and is_channels_first(main_output(file.graph), file) else len(shape) - 1
    # A recurrent layer may put the sequence first.
    batch = next((axis for axis, size in enumerate(shape[:channel]) if size == _rows(file)), 0)
    vectors = pooled(editor, features, shape, batch, channel, dtype)
    width = shape[channel]
    weight = editor.weight("head.weight", initial_weight((classes, width), width, dtype))
    bias = editor.weight("head.bias", initial_weight((classes,), width, dtype))
    logits = editor.node("Gemm", [vectors, weight, bias], "logits", transB=1)
    logits.dtype = onnx_ir.DataType.from_numpy(dtype)
    logits.shape = onnx_ir.Shape([declared[batch] if declared else None, classes])
    set_outputs(editor.graph, [logits])
    return editor.finish()


def _rows(file: Analysis) -> int:
    first = next((port.shape[0] for port in file.inputs if port.shape), None)
    return first if isinstance(first, int) else ROWS


def shape_of(file: Analysis, features: onnx_ir.Value) -> Shape:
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


def is_channels_first(value: onnx_ir.Value, file: Analysis) -> bool:
    while (node := value.producer()) is not None and node.op_type in _LAYOUT_KEEPING:
        value = next((operand for operand in operands(node) if operand in file.data), operands(node)[0])
    return node is not None and any(word in node.op_type for word in _CHANNELS_FIRST)


def pooled(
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


class LastLayer(NamedTuple):
    layer: onnx_ir.Node
    bias: tuple[onnx_ir.Node, int] | None  # where a separate Add reads it
    scores: onnx_ir.Value


def last_layer(graph: onnx_ir.Graph, *, any_kernel: bool = False) -> LastLayer | None:
    """The linear layer or 1x1 convolution that gives the model's scores, if it ends in one.

    With `any_kernel`, a wider convolution counts too, such as the last one of a U-Net.
    """
    data = downstream(live_nodes(graph), data_inputs(graph))
    value = scores = _positive_class(main_output(graph))
    passed: list[str] = []
    bias = None
    while (node := value.producer()) is not None:
        stored = [i for i, each in enumerate(node.inputs) if each is not None and each not in data]
        if _is_layer(node, stored, any_kernel=any_kernel):
            return LastLayer(node, bias, scores)
        if bias is not None or len(stored) == len(node.inputs):
            return None
        if node.op_type == "Add" and len(stored) == 1:
            bias = node, stored[0]
        elif not _is_tail(node, stored, passed):
            return None
        passed.append(node.op_type)
        value = next(each for each in operands(node) if each in data)
    return None


def _positive_class(scores: onnx_ir.Value) -> onnx_ir.Value:
    """`p` if the scores are `1 - p` and `p` concatenated, and otherwise the scores themselves."""
    sides = operands(concat) if (concat := made_by(scores, "Concat")) else []
    is_binary = len(sides) == 2 and made_by(sides[0], "Sub") and made_by(sides[1], "Sigmoid")
    return sides[1] if is_binary else scores


def _is_layer(node: onnx_ir.Node, stored: Container[int], *, any_kernel: bool) -> bool:
    if node.op_type == "Conv" or (any_kernel and node.op_type == "ConvTranspose"):
        fits = 1 in stored and (any_kernel or math.prod(_stored_input(node, 1).shape[2:]) == 1)
        return fits and node.attributes.get_int("group", 1) == 1
    if node.op_type in ("Gemm", "MatMul"):
        return 1 in stored and _stored_input(node, 1).ndim == 2
    return node.op_type == "LinearClassifier"


def _is_tail(node: onnx_ir.Node, stored: list[int], passed: list[str]) -> bool:
    if node.op_type in ("Div", "Mul"):  # a temperature
        return len(stored) == 1 and _stored_input(node, stored[0]).size == 1
    if node.op_type == "Relu":  # SqueezeNet's, before its pooling
        return any(pool in passed for pool in _POOLS)
    return node.op_type in TAIL and not (node.op_type == "BatchNormalization" and "Relu" in passed)


def _stored_input(node: onnx_ir.Node, position: int) -> Value:
    assert node.graph is not None
    return Reader(node.graph.opset_imports, {}).read(node.graph, [operands(node)[position]])[0]


def with_replaced_layer(file: Analysis, classes: int, *, any_kernel: bool, logits: bool) -> onnx_ir.Model:
    editor = Editor(file.model)
    found = last_layer(editor.graph, any_kernel=any_kernel)
    if found is None:
        raise OnwardError(
            "The model does not end in a linear layer or a 1x1 convolution that could be replaced."
        )
    change = _Replacement(editor, found.layer, classes, logits=logits)
    if found.bias:
        change.replace_bias(*found.bias)
    changed = change.adapt_tail(found.scores)
    outputs = [value for value in editor.graph.outputs if value in changed or value not in change.affected]
    set_outputs(editor.graph, outputs if found.scores in outputs else [found.scores, *outputs])
    found.scores.dtype = found.scores.dtype or onnx_ir.DataType.from_numpy(change.dtype)
    model = editor.finish()
    _declare_shapes(file, model, changed, found.layer)
    return model


class _Replacement:
    def __init__(self, editor: Editor, layer: onnx_ir.Node, classes: int, *, logits: bool) -> None:
        self._editor, self._layer, self._classes = editor, layer, classes
        self._is_conv, self._ends_in_logits = "Conv" in layer.op_type, logits
        self.affected = downstream(editor.graph, layer.outputs)
        if layer.op_type == "LinearClassifier":
            self._replace_attributes()
            return
        weight = _stored_input(layer, 1)
        axis = 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1
        self.dtype, self._old = weight.dtype, weight.shape[axis]
        self._fan_in = weight.size // self._old
        shape = (*weight.shape[:axis], classes, *weight.shape[axis + 1 :])
        elements = initial_weight(shape, self._fan_in, self.dtype)
        # The stored weight keeps its name and its layout, so that it can go back into its framework.
        swap = made_by(layer.inputs[1], "Transpose")
        if swap and weight.ndim == 2 and len(swap.outputs[0].uses()) == 1:
            self._store(swap, 0, elements.T)
            swap.outputs[0].shape = None
        else:
            self._store(layer, 1, elements)
        if operand(layer, 2) is not None:
            self.replace_bias(layer, 2)

    def replace_bias(self, node: onnx_ir.Node, position: int) -> None:
        spread = (1,) * (_stored_input(self._layer, 1).ndim - 2) if node is not self._layer else ()
        self._store(node, position, initial_weight((self._classes, *spread), self._fan_in, self.dtype))

    def adapt_tail(self, scores: onnx_ir.Value) -> set[onnx_ir.Value]:
        """Adapts the nodes after the layer to the new classes. Returns the values that remain valid."""
        changed = {self._layer.outputs[-1]}
        needed = set(live_nodes(self._editor.graph, [scores]))
        for node in self._editor.graph:
            read = self.affected.intersection(operands(node))
            if read and read <= changed and (node in needed or node.op_type in TAIL | {"ArgMax"}):
                self._fit(node)
                changed.update(node.outputs)
        return changed

    def _fit(self, node: onnx_ir.Node) -> None:
        widened = self._old == 1 < self._classes and not self._is_conv
        is_dropped = self._ends_in_logits and node.op_type in _ACTIVATIONS
        if node.op_type in _ROUNDING:  # to the range of the old scores
            is_dropped, node.domain, node.outputs[0].type = True, "", None
        if node.op_type == "BatchNormalization":
            for position, fill in enumerate((1, 0, 0, 1), start=1):
                self._store(node, position, np.full(self._classes, fill, _stored_input(node, position).dtype))
        # After a Relu, a class whose first scores are all negative would never learn.
        elif is_dropped or node.op_type == "Relu" or (widened and node.op_type in ("Reshape", "Squeeze")):
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
        elif node.op_type == "Sigmoid" and self._old == 1 < self._classes:
            node.op_type = "Softmax"
            node.attributes["axis"] = onnx_ir.AttrInt64("axis", self._class_axis())
        elif node.op_type in ("Reshape", "Resize"):
            self._fit_sizes(node, 1 if node.op_type == "Reshape" else 3)

    def _class_axis(self) -> int:
        return 1 if self._is_conv or self._editor.model.opset_imports[""] < 11 else -1

    def _fit_sizes(self, node: onnx_ir.Node, position: int) -> None:
        given = operand(node, position)
        if given is not None and (stored := get_const_tensor(given)) is not None:
            sizes = stored.numpy().copy()
            if len(places := np.flatnonzero(sizes[1:] == self._old)):
                sizes[1 + places[0 if self._is_conv else -1]] = self._classes
                self._store(node, position, sizes)

    def _replace_attributes(self) -> None:
        attributes = self._layer.attributes
        self.dtype, self._old = FLOAT32, len(attributes["intercepts"].value)
        self._fan_in = len(attributes["coefficients"].value) // self._old
        for name, size in (("coefficients", self._classes * self._fan_in), ("intercepts", self._classes)):
            attributes[name] = onnx_ir.AttrFloat32s(
                name, initial_weight((size,), self._fan_in, FLOAT32).tolist()
            )
        attributes.pop("classlabels_strings", None)
        if self._ends_in_logits:
            attributes.pop("post_transform", None)
        attributes["classlabels_ints"] = onnx_ir.AttrInt64s("classlabels_ints", range(self._classes))
        self._layer.outputs[0].type = self._layer.outputs[0].shape = None

    def _store(self, node: onnx_ir.Node, position: int, elements: Array) -> None:
        old = node.inputs[position]
        assert old is not None
        node.replace_input_with(position, self._editor.weight(str(old.name), elements))


def _declare_shapes(
    before: Analysis, model: onnx_ir.Model, changed: set[onnx_ir.Value], layer: onnx_ir.Node
) -> None:
    """Updates the declared shapes after the layer. Outputs keep their dynamic axes."""
    declared = {value: port_of(value).shape for value in model.graph.outputs if value in changed}
    for value in changed:
        value.shape = None
    values = probed(Analysis(model, before.weights))
    if not values and probed(before):
        raise OnwardError(
            f"The nodes after {label_of(layer)!r} fit only its old number of classes. Cut the model at "
            f"that layer's input, {operands(layer)[0].name!r}, with `outputs=` (--cut); then add the head."
        )
    for value, dims in declared.items():
        old = dict(enumerate(dims or [None]))
        sizes = values[value].shape if values else [None] * len(old)
        value.shape = onnx_ir.Shape(
            [size if isinstance(old.get(axis, 0), int) else old[axis] for axis, size in enumerate(sizes)]
        )
