"""Classifies each stored float tensor as a parameter, a running statistic or a constant, with a reason."""

import re
from typing import Literal, NamedTuple

import onnx_ir
from onnx_ir.convenience import get_const_tensor

from onward.frontend.imported.analysis import tables
from onward.frontend.imported.analysis.quantization import scales_and_zero_points
from onward.frontend.imported.analysis.structure import made_by, operands, origin
from onward.frontend.imported.analysis.torch_hints import TorchHints
from onward.frontend.imported.analysis.uses import Kind, Use, Uses
from onward.ir import Array
from onward.ir.schema import schema_of

Role = Literal["parameter", "statistic", "constant"]

_LINEAR = ("Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul")
_RECURRENT = ("GRU", "LSTM", "RNN", "Loop", "Scan")
_LEARNED_NAME = re.compile(r"weight|bias|gamma|beta$|token$|embed|temperature|logit_scale", re.IGNORECASE)
_FIXED_NAME = re.compile(
    r"mask|cst\d*$|(^|_)(mean|std|var|variance|eps|epsilon|anchors?|grid|strides?|pe)(_\d+)?$", re.I
)
_DEVIATION_NAME = re.compile(r"(^|[._])log|std|sigma|(^|[._])var", re.IGNORECASE)
_GENERATED_NAME = re.compile(r"onnx::|/|\d+$|(val|const|zeros|ones|full|expand)([_\d]|ant|$)", re.IGNORECASE)


class Verdict(NamedTuple):
    role: Role
    reason: str
    # Set for a constant in a place where a parameter could be. State dicts and checkpoints include it.
    saved: bool = False


def _parameter(reason: str) -> Verdict:
    return Verdict("parameter", reason)


def _constant(reason: str) -> Verdict:
    return Verdict("constant", reason)


class Judge:
    def __init__(self, model: onnx_ir.Model, uses: Uses) -> None:
        self.uses = uses
        self.torch = TorchHints(model)
        self._scales = scales_and_zero_points(self.uses.nodes, self.uses.data)
        initializers = (self.uses.of(value) for value in model.graph.initializers.values())
        self._weights_are_initializers = any(use and use.kind == Kind.LAYER for use in initializers)

    def __call__(self, value: onnx_ir.Value, array: Array) -> Verdict:
        """The role of a floating-point initializer or Constant."""
        use = self.uses.of(value)
        if use is None or not array.size:
            return _constant("nothing uses it")
        if use.kind == Kind.STATISTIC:
            return Verdict("statistic", f"running {'mean' if use.position == 3 else 'variance'} of BatchNorm")
        if use.kind == Kind.FIXED:
            return _constant(_describe_use(use))
        verdict = self._by_use(value, array, use)
        reason = self._fixed_anyway(value, array, use) if verdict.role == "parameter" else None
        return Verdict("constant", reason, saved=True) if reason else verdict

    def _fixed_anyway(self, value: onnx_ir.Value, array: Array, use: Use) -> str | None:
        """Why an apparent parameter is a constant. Files do not record which weights were frozen."""
        name = str(value.name)
        if value in self._scales:
            return "scale or zero point of a quantisation"
        if use.node is None:
            return "a stored number that is only returned" if _is_setting(name, array) else None
        if use.node.op_type in _LINEAR:
            return _fixed_in_layer(name, array, use.node, use.position)
        if use.kind == Kind.LAYER or _is_bias(use, array) or _LEARNED_NAME.search(name.rpartition(".")[2]):
            return None
        return _fixed_operand(array, use.node)

    def _by_use(self, value: onnx_ir.Value, array: Array, use: Use) -> Verdict:
        if verdict := self._by_exporter(value, array, use) or _by_formula(array):
            return verdict
        if use.kind == Kind.LAYER and use.direct:
            return _parameter(_describe_use(use))
        if tables.is_mask(array):
            return _constant("a mask")
        if use.direct and _is_bias(use, array):
            return _parameter("bias of a linear layer")
        return self._by_context(value, array, use)

    def _by_exporter(self, value: onnx_ir.Value, array: Array, use: Use) -> Verdict | None:
        if kind := self.torch.kind(value):
            return Verdict("parameter" if kind == "parameter" else "constant", f"a {kind} in PyTorch")
        if self.torch.exported and self._weights_are_initializers and made_by(value, "Constant"):
            return _constant("a Constant node, which PyTorch never makes of a parameter")
        generated = self.torch.lists_parameters and _GENERATED_NAME.match(str(value.name))
        if generated and use.kind == Kind.LAYER and tables.is_uniform(array):
            return _constant("filled in by PyTorch's exporter")
        return None

    def _by_context(self, value: onnx_ir.Value, array: Array, use: Use) -> Verdict:
        name = str(value.name)
        last_word = re.split(r"[./]", name)[-1]
        if _LEARNED_NAME.search(last_word) and not name.startswith("/"):
            return _parameter("named like a parameter")
        if _FIXED_NAME.search(last_word):
            return _constant("named like a constant")
        # PyTorch gives a scalar a real name only if it is a member of the module.
        held = self.torch.exported and not (self.torch.lists_parameters or _GENERATED_NAME.match(name))
        if array.size == 1 and not held:
            return _constant("a single number")
        if self._weights_are_initializers and made_by(value, "Constant"):
            return _constant("a Constant node, in a file whose weights are initializers")
        if tables.is_grid(array):
            return _constant("a grid of round numbers")
        if use.kind == Kind.LAYER or use.node is None:
            return _parameter(_describe_use(use))
        if reason := self._normalises(use.node, use.position, array):
            return _constant(reason)
        if tables.is_uniform(array) and not _starts_uniform(name, array, use.node):
            return _constant("an initial state" if use.node.op_type in _RECURRENT else "one value throughout")
        return _parameter(f"operand of {use.node.op_type}")

    def _normalises(self, node: onnx_ir.Node, position: int, array: Array) -> str | None:
        if node.op_type not in ("Add", "Div", "Mul", "Sub") or not self.uses.has_layers:
            return None
        other = operands(node)[1 - position]
        centred = (sub := made_by(other, "Sub")) and operands(sub)[1] not in self.uses.data
        if other not in self.uses.after_layers:
            per_colour = array.ndim >= 3 and array.size == 3
            if node.op_type in ("Div", "Sub") or per_colour or (node.op_type == "Mul" and centred):
                return "normalises the input"
        divided = any(reader.op_type == "Div" for reader in node.outputs[0].consumers())
        if position == 1 and ((node.op_type == "Sub" and divided) or (node.op_type == "Div" and centred)):
            return "mean or spread of a normalisation"
        return None


def _by_formula(array: Array) -> Verdict | None:
    if tables.is_position_table(array):
        return _constant("a table of sines and cosines")
    return _constant("a geometric series of frequencies") if tables.is_frequencies(array) else None


def _is_setting(name: str, array: Array) -> bool:
    """A version or a size, as opposed to a learned output such as a policy's log standard deviation."""
    if "version" in name.lower():
        return True
    fresh = array.size > 1 and tables.is_uniform(array)
    return tables.is_whole(array) and not (
        fresh or _LEARNED_NAME.search(name) or _DEVIATION_NAME.search(name)
    )


def _fixed_in_layer(name: str, array: Array, layer: onnx_ir.Node, position: int) -> str | None:
    convolves = layer.op_type.startswith("Conv")
    if position < 2 or layer.op_type == "Einsum":
        return tables.fixed_filter(name, array, convolves=convolves and position == 1)
    # The offset of a colour conversion is a part of it. Behind any other fixed filter, a bias may be learned.
    weight = origin(operands(layer)[1])
    stored = get_const_tensor(weight)
    if stored is None or stored.shape.numpy()[1:] != (3, 1, 1) or array.size != 3:
        return None
    return tables.fixed_filter(str(weight.name), stored.numpy(), convolves=True)


def _fixed_operand(array: Array, node: onnx_ir.Node) -> str | None:
    if tables.is_lattice(array):
        return "a grid of coordinates"
    if node.op_type != "Mul" or tables.is_uniform(array):
        return None
    if array.ndim > 1 and array.shape[-1] == 2 and array.size > 2 and tables.is_whole(array):
        return "the sizes of anchor boxes"
    if tables.is_window(array):
        return "a window function"
    summed = any(reader.op_type == "ReduceSum" for reader in node.outputs[0].consumers())
    is_ramp = summed and tables.is_vector(array) and tables.is_ramp(array.reshape(-1))
    return "evenly spaced numbers" if is_ramp else None


def _is_bias(use: Use, array: Array) -> bool:
    """Whether it is added to a linear layer's result, with one element for each output."""
    if use.node is None or use.node.op_type != "Add" or not tables.is_vector(array):
        return False
    layer = made_by(origin(operands(use.node)[1 - use.position]), *_LINEAR)
    if layer is None or len(operands(layer)) != 2:
        return False
    weight = get_const_tensor(origin(operands(layer)[1], ("Cast", "Identity", "Transpose")))
    if array.size > 1:
        return weight is not None or made_by(operands(layer)[1], "Reshape") is not None
    shape = () if weight is None else weight.shape.numpy()
    return len(shape) == 1 or 1 in (shape[:1] if layer.op_type == "Conv" else shape)


def _starts_uniform(name: str, array: Array, node: onnx_ir.Node) -> bool:
    """Whether a tensor of equal elements is an untrained parameter, such as a scale of ones."""
    if node.op_type not in ("Add", "Concat", "Mul", "Sub", "Sum"):
        return False
    if any(reader.op_type == "Softmax" for reader in node.outputs[0].consumers()):
        return tables.is_vector(array)
    return not _GENERATED_NAME.match(name) or (node.op_type != "Concat" and tables.is_vector(array))


def _describe_use(use: Use) -> str:
    if use.node is None:
        return "returned by the graph"
    schema = schema_of(use.node.op_type)
    formals = [formal.name for formal in schema.inputs] if schema else []
    formal = formals[min(use.position, len(formals) - 1)] if formals else use.position
    return f"{'' if use.direct else 'goes into '}input {formal} of {use.node.op_type}"
