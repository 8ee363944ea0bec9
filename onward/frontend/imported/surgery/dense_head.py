"""New heads that answer for each token or pixel: a linear layer, or a decoder on a backbone's features."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir

from onward.errors import OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import data_inputs, downstream, live_nodes, operands
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.probing import probed
from onward.frontend.imported.replay import on_placeholders
from onward.frontend.imported.surgery.editing import Editor, set_outputs
from onward.frontend.imported.surgery.head import initial_weight, is_channels_first, last_layer, main_output
from onward.ir import Shape, TensorType

_PROBED_SIDE = 224  # a multiple of the usual strides and patch sizes
_WIDTH = 64
_STEM_STRIDE = 4
_MOST_EXTRA_TOKENS = 8  # a class token, and registers
_RESIZE_OPSET = 11

Shapes = Mapping[onnx_ir.Value, Shape]


def classes_per_token(file: Analysis) -> int | None:
    """The number of classes, if the file ends in a layer that scores each token."""
    shape = _token_shapes(file)[main_output(file.graph)]
    return shape[-1] if len(shape) == 3 and last_layer(file.graph) else None


def classes_per_pixel(file: Analysis) -> int | None:
    """The number of classes, if the file ends in a layer that scores each pixel."""
    shapes, found = _image_shapes(file), last_layer(file.graph, any_kernel=True)
    if found is None or sum(size > 1 for size in shapes[found.scores][1:]) < 2:
        return None
    if "Conv" not in found.layer.op_type and len(shapes[found.scores]) < 4:  # a transformer's tokens
        return None
    return shapes[found.layer.outputs[0]][1 if "Conv" in found.layer.op_type else -1]


def with_token_head(file: Analysis, classes: int) -> onnx_ir.Model:
    """Adds a linear layer to the output, or if that is pooled, to the last hidden state."""
    shapes, output = _token_shapes(file), main_output(file.graph)
    positions = shapes[data_inputs(file.graph)[0]][:2]
    states = [value for value in _features(file, output, shapes) if shapes[value][:-1] == positions]
    if not states:
        raise OnwardError("The model has no tensor of [batch, tokens, features] to put a head on.")
    hidden = Counter(shapes[value][-1] for value in states).most_common(1)[0][0]
    state = output if output in states else [value for value in states if shapes[value][-1] == hidden][-1]
    head, width = _Builder(file, state), shapes[state][-1]
    product = head.node("MatMul", [head.copy_of(state), head.random("weight", (width, classes), width)])
    logits = head.editor.node("Add", [product, head.random("bias", (classes,), width)], "logits")
    return head.finish(logits, [*(file.inputs[0].shape or (None, None))[:2], classes])


def with_decoder(file: Analysis, classes: int) -> onnx_ir.Model:
    """Adds a feature pyramid that merges the backbone's last feature map of each stride, coarsest first."""
    shapes, image = _image_shapes(file), data_inputs(file.graph)[0]
    sides = [1, 2] if shapes[image][1] not in (1, 3) and shapes[image][3] <= 4 else [2, 3]
    deepest, *finer = _levels(file, shapes, shapes[image][sides[0]])
    head = _Builder(file, deepest.value)
    y = head.lateral("lateral0", deepest, shapes)
    for number, level in enumerate(finer, 1):
        skip = head.lateral(f"lateral{number}", level, shapes)
        merged = head.node("Add", [head.resized(y, head.node("Shape", [skip])), skip])
        y = head.node("Relu", [head.convolved(f"block{number}", merged, _WIDTH, 3)])
    weights = [
        head.random("weight", (classes, _WIDTH, 1, 1), _WIDTH),
        head.random("bias", (classes,), _WIDTH),
    ]
    scores = head.node("Conv", [y, *weights], kernel_shape=[1, 1])
    sizes = [head.sizes(scores, [0, 1]), head.sizes(head.copy_of(image), sides)]
    logits = head.resized(scores, head.node("Concat", sizes, axis=0), "logits")
    declared = port_of(image).shape or ()
    model = head.finish(logits, [declared[0], classes, *(declared[axis] for axis in sides)])
    _raise_opset(model)
    return model


class _Level(NamedTuple):
    """A feature map, or tokens that lie on the map `grid` shrunk by `factor`, or an image to stride over."""

    value: onnx_ir.Value
    grid: onnx_ir.Value | None = None
    factor: int = 1


def _levels(file: Analysis, shapes: Shapes, height: int) -> list[_Level]:
    found = last_layer(file.graph)
    end = operands(found.layer)[0] if found else main_output(file.graph)
    levels: dict[int, _Level] = {}  # by the logarithm of the stride
    grid = None
    for value in _features(file, end, shapes):
        shape = shapes[value]
        is_convolved = any("Conv" in node.op_type or "Pool" in node.op_type for node in value.consumers())
        if len(shape) == 4 and min(shape[2:]) > 1 and (is_convolved or is_channels_first(value, file)):
            grid = value
            levels[round(math.log2(height / shape[2]))] = _Level(value)
        elif len(shape) == 3 and grid is not None and shape[0] == shapes[grid][0]:
            for factor in (1, 2, 4, 8):
                rows, columns = (side // factor for side in shapes[grid][2:])
                if rows > 1 and 0 <= shape[1] - rows * columns <= _MOST_EXTRA_TOKENS:
                    levels[round(math.log2(height / rows))] = _Level(value, grid, factor)
                    break
    if not levels:
        raise OnwardError("The model has no feature map that a head for pixels could read.")
    if 2 ** min(levels) > _STEM_STRIDE:  # a transformer's patches are too coarse for outlines
        first = next(node for node in file.nodes if node.op_type == "Conv" and node.inputs[0] in file.data)
        levels[0] = _Level(operands(first)[0], factor=_STEM_STRIDE)
    return [levels[stride] for stride in sorted(levels, reverse=True)]


def _features(file: Analysis, end: onnx_ir.Value, shapes: Shapes) -> list[onnx_ir.Value]:
    """The tensors before `end` that depend on both the data and a weight, in order."""
    learnt = downstream(file.nodes, (value for weight in file.weights for value in weight.values))
    nodes = (node for node in live_nodes(file.graph, [end]) if node.graph is file.graph)
    made = (value for node in nodes if node.op_type != "Pad" for value in node.outputs)
    return [value for value in made if value in shapes and value in learnt and value in file.data]


def _token_shapes(file: Analysis) -> Shapes:
    if not (values := probed(file)):
        raise OnwardError(
            "The model's shapes cannot be worked out. `onward inspect` says what is in the way."
        )
    return {value: traced.shape for value, traced in values.items() if hasattr(traced, "shape")}


def _image_shapes(file: Analysis) -> Shapes:
    (port, *others), image = file.inputs, data_inputs(file.graph)[0]
    if others or len(port.shape or ()) != 4:
        taken = ", ".join(f"{each.name!r} {each}" for each in file.inputs)
        raise OnwardError(f"A head for pixels needs a model that takes one batch of images, not {taken}.")
    dims = port.shape or ()
    usual = (2, _PROBED_SIDE if dims[3] in (1, 3, 4) else 3, _PROBED_SIDE, _PROBED_SIDE)
    shape = tuple(dim if isinstance(dim, int) else size for dim, size in zip(dims, usual, strict=True))
    replay = on_placeholders(file, {image: TensorType(file.dtypes[port.name], shape)})
    replay.run()
    return {value: traced.shape for value, traced in replay.values.items() if hasattr(traced, "shape")}


class _Builder:
    """Adds nodes and weights whose names begin with `head.`, in the dtype of `features`."""

    def __init__(self, file: Analysis, features: onnx_ir.Value) -> None:
        self.editor = Editor(file.model)
        self._values = onnx_ir.convenience.create_value_mapping(self.editor.graph)
        declared = features.dtype or main_output(file.graph).dtype or onnx_ir.DataType.FLOAT
        self._dtype = declared.numpy()

    def copy_of(self, value: onnx_ir.Value) -> onnx_ir.Value:
        return self._values[str(value.name)]

    def node(self, op: str, inputs: list[onnx_ir.Value], **attrs: object) -> onnx_ir.Value:
        return self.editor.node(op, inputs, f"head.{op.lower()}", **attrs)

    def random(self, name: str, shape: Shape, fan_in: int) -> onnx_ir.Value:
        return self.editor.weight(f"head.{name}", initial_weight(shape, fan_in, self._dtype))

    def integers(self, *numbers: int) -> onnx_ir.Value:
        return self.editor.weight("head.integers", np.array(numbers, np.int64))

    def sizes(self, x: onnx_ir.Value, axes: list[int]) -> onnx_ir.Value:
        return self.node("Gather", [self.node("Shape", [x]), self.integers(*axes)])

    def resized(self, x: onnx_ir.Value, sizes: onnx_ir.Value, name: str = "head.resized") -> onnx_ir.Value:
        unused = self.editor.weight("head.unused", np.zeros(0, np.float32))  # required before opset 13
        return self.editor.node("Resize", [x, unused, unused, sizes], name, mode="linear")

    def convolved(
        self, name: str, x: onnx_ir.Value, channels: int, size: int, stride: int = 1
    ) -> onnx_ir.Value:
        """A convolution with BatchNorm, which makes up for the unknown scale of a file's features."""
        weight = self.random(f"{name}.weight", (_WIDTH, channels, size, size), channels * size * size)
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
        fills = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        norm = [
            self.editor.weight(f"head.{name}.norm.{key}", np.full(_WIDTH, fill, self._dtype))
            for key, fill in fills.items()
        ]
        return self.node("BatchNormalization", [self.node("Conv", [x, weight], **window), *norm])

    def lateral(self, name: str, level: _Level, shapes: Shapes) -> onnx_ir.Value:
        x, shape = self.copy_of(level.value), shapes[level.value]
        if level.grid is None:
            return self.convolved(name, x, shape[1], 2 * level.factor - 1, level.factor)
        extra = shape[1] - math.prod(side // level.factor for side in shapes[level.grid][2:])
        patches = self.node("Slice", [x, self.integers(extra), self.integers(2**31), self.integers(1)])
        sides = self.node("Div", [self.sizes(self.copy_of(level.grid), [2, 3]), self.integers(level.factor)])
        sizes = self.node("Concat", [self.integers(0, 0), sides], axis=0)
        laid_out = self.node("Reshape", [self.node("Transpose", [patches], perm=[0, 2, 1]), sizes])
        return self.convolved(name, laid_out, shape[2], 1)

    def finish(self, logits: onnx_ir.Value, dims: list[int | str | None]) -> onnx_ir.Model:
        logits.dtype, logits.shape = onnx_ir.DataType.from_numpy(self._dtype), onnx_ir.Shape(dims)
        set_outputs(self.editor.graph, [logits])
        return self.editor.finish()


def _raise_opset(model: onnx_ir.Model) -> None:
    """Older opsets cannot resize to a size. An op that has changed since has lost an attribute."""
    if (opset := model.opset_imports[""]) >= _RESIZE_OPSET:
        return
    for node in (node for node in model.graph.all_nodes() if not node.domain):
        if node.attributes.get_int("spatial") == 1:
            del node.attributes["spatial"]
        is_new = str(node.name).startswith("/head/")
        known = onnx.defs.get_schema(node.op_type, _RESIZE_OPSET).attributes.keys()
        if not is_new and (node.op_type in ("Resize", "Upsample") or node.attributes.keys() - known):
            raise OnwardError(
                f"A head for pixels needs opset {_RESIZE_OPSET}, and the model's {node.op_type} is of opset "
                f"{opset}. Upgrade the file with `onnx.version_converter.convert_version`."
            )
    model.opset_imports[""] = _RESIZE_OPSET
