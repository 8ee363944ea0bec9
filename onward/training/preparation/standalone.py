"""Splices the preparation of the inputs, and the decoding of the output, into a model's graph."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import DTypeLike

from onward.errors import OnwardError
from onward.frontend.imported.analysis.structure import inlined
from onward.frontend.imported.files.metadata import DATA_INFO_KEY, TRAINING_KEY
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.probing import probed
from onward.frontend.imported.surgery.head import main_output
from onward.frontend.losses.logits import last_activation, plain_activation
from onward.frontend.nn.module import as_file
from onward.training.preparation.card import Card

Variable = Any  # graphsurgeon's, or an array or a number that becomes a constant

_OPSET = 11  # the first with Range and Round
_RESULT_TYPES = {"Greater": bool, "Equal": bool, "IsNaN": bool, "ArgMax": np.int64, "Shape": np.int64}


class Splice:
    """`scores` is the model's output, `shape` its shape for a made-up input, and `activation` its last op."""

    def __init__(self, model: ImportedModel, card: Card) -> None:
        import onnx_graphsurgeon  # type: ignore[import-untyped]

        file, self.card, self._gs, self._numbers = analysis_of(model), card, onnx_graphsurgeon, count()
        output = main_output(file.graph)
        if (traced := probed(file).get(output)) is None:
            raise OnwardError(
                "The model's output cannot be worked out. `onward inspect` says what is in the way."
            )
        last = last_activation(plain_activation(traced), "Softmax", "LogSoftmax", "Sigmoid")
        self.shape, self.activation = traced.shape, last and last.activation.op
        self._names = (card.info and card.info.class_names) or model.classes
        self._proto = _at_least_opset(onnx_ir.to_proto(inlined(as_file(model) or file.model)))
        self.graph = onnx_graphsurgeon.import_onnx(self._proto)
        self.inputs = {port.name: port for port in file.inputs}
        self._batch = next(iter(file.inputs[0].shape or ()), None) or "N"
        self._tensors, self._image = self.graph.tensors(), None
        self.scores = self.cast(self._tensors[output.name], np.float32)
        self.graph.inputs, self.graph.outputs = [self._tensors[name] for name in self.inputs], []

    def op(self, kind: str, *inputs: Variable, dtype: DTypeLike | None = None, **attrs: Any) -> Variable:
        """A Python number takes the dtype of the first input, and a list is int64."""
        own = next((x.dtype for x in inputs if hasattr(x, "dtype") and x.dtype != bool), np.float32)
        operands = [x if isinstance(x, self._gs.Variable) else self._constant(x, own) for x in inputs]
        result = self._gs.Variable(self._name(kind), dtype or _RESULT_TYPES.get(kind, own))
        domain = "ai.onnx.ml" if kind == "LabelEncoder" else None
        self.graph.nodes.append(self._gs.Node(kind, result.name, attrs, operands, [result], domain))
        return result

    def cast(self, x: Variable, dtype: DTypeLike) -> Variable:
        return self.op("Cast", x, dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def rows(self, x: Variable) -> Variable:
        return self.op("Reshape", x, [0, -1]) if len(self.shape) > 1 else self.op("Reshape", x, [-1, 1])

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str] = ()) -> Variable:
        self.graph.inputs.append(
            variable := self._gs.Variable(self._free(name), dtype, [self._batch, *shape])
        )
        return variable

    def image(self) -> Variable:
        self._image = self.input("image", np.uint8, ["H", "W", 3])
        return self._image

    def feed(self, name: str, x: Variable) -> None:
        """Makes `x`, in the dtype and the shape that the model declares, its input of this name."""
        old, row = self._tensors[name], (self.inputs[name].shape or [0, None])[1:]
        if sum(not isinstance(size, int) for size in row) < 2 and self.inputs[name].shape:
            x = self.op("Reshape", x, [0, *(size if isinstance(size, int) else -1 for size in row)])
        x = x if np.dtype(old.dtype) == np.dtype(x.dtype) else self.cast(x, old.dtype)
        self.graph.inputs = [each for each in self.graph.inputs if each is not old]
        self.graph.nodes.append(self._gs.Node("Identity", self._name("input"), {}, [x], [old]))

    def output(self, name: str, x: Variable, shape: Sequence[str | None]) -> None:
        result = self._gs.Variable(
            self._free(name), x.dtype, [self._batch, *(s or f"{name}_width" for s in shape)]
        )
        self.graph.nodes.append(self._gs.Node("Identity", self._name("output"), {}, [x], [result]))
        self.graph.outputs.append(result)

    def probabilities(self, scores: Variable, axis: int) -> Variable:
        """Of two or more classes. Before opset 13, Softmax could not take one inner axis alone."""
        rank = (
            2 if axis == 1 and np.prod(self.shape[1:]) == max(self.shape[1:], default=1) else len(self.shape)
        )
        if min(self.shape[1:], default=1) == 1 and (rank > 2 or np.prod(self.shape[1:]) == 1):
            second = scores if self.activation == "Sigmoid" else self.op("Sigmoid", scores)
            return self.op("Concat", self.op("Sub", 1, second), second, axis=axis)
        if self.activation == "Softmax":
            return scores
        if self.activation == "Sigmoid":
            scores = self.op("Log", self.op("Div", scores, self.op("Sub", 1 + 1e-7, scores)))
        swap = [{axis: rank - 1, rank - 1: axis}.get(n, n) for n in range(rank)]
        return self.op(
            "Transpose", self.op("Softmax", self.op("Transpose", scores, perm=swap), axis=rank - 1), perm=swap
        )

    def labels(self, probabilities: Variable, axis: int) -> Variable:
        """The likeliest class's name, or its number if the classes have none."""
        chosen, names = self.op("ArgMax", probabilities, axis=axis, keepdims=0), list(self._names or ())
        if not names:
            return chosen
        if isinstance(names[0], int):
            return self.op("Gather", np.array(names), chosen, dtype=np.int64)
        names += map(str, range(len(names), max(self.shape[1:], default=0)))
        return self.op(
            "LabelEncoder", chosen, dtype=object, keys_int64s=[*range(len(names))], values_strings=names
        )

    def resized(self, x: Variable, sizes: Sequence[Variable], *, rounds: bool = False) -> Variable:
        """[N, C, H, W] at another height and width, with the bilinear filter of Pillow, which antialiases.

        It is two matmuls, since Resize has that filter only from opset 18 on.
        """
        for axis, new in ((3, sizes[1]), (2, sizes[0])):
            old, new = self.size(x, axis), self.op("Identity", new)
            scale = self.op("Div", old, new)
            centres = self.op("Mul", self.op("Range", 0.5, new, 1), scale)
            distance = self.op(
                "Sub", self.op("Reshape", centres, [-1, 1]), places := self.op("Range", 0.5, old, 1)
            )
            weights = self.op("Relu", self.op("Sub", self.op("Max", scale, 1), self.op("Abs", distance)))
            totals = self.op("MatMul", weights, self.op("Reshape", self.op("Sign", places), [-1, 1]))
            weights = self.op("Div", weights, totals)
            x = (
                self.op("MatMul", weights, x)
                if axis == 2
                else self.op("MatMul", x, self.op("Transpose", weights))
            )
            x = self.op("Floor", self.op("Add", x, 0.5)) if rounds else x
        return x

    def at_image_size(self, x: Variable) -> Variable:
        return (
            x if self._image is None else self.resized(x, [self.size(self._image, axis) for axis in (1, 2)])
        )

    def size(self, x: Variable, axis: int) -> Variable:
        return self.cast(self.op("Gather", self.op("Shape", x), axis), np.float32)

    def finish(self) -> onnx.ModelProto:
        """Graphsurgeon drops the metadata. Onward's own stays out, as it describes the old inputs."""
        inputs = list(self.graph.inputs)
        self.graph.cleanup().toposort()
        self.graph.inputs = inputs
        proto: onnx.ModelProto = self._gs.export_onnx(self.graph)
        opsets = {entry.domain: entry.version for entry in self._proto.opset_import}
        opsets["ai.onnx.ml"] = max(opsets.get("ai.onnx.ml", 0), 2)
        used = {
            "",
            *(node.domain for node in proto.graph.node),
            *(e.domain for e in self._proto.opset_import),
        }
        del proto.opset_import[:]
        proto.opset_import.extend(
            onnx.helper.make_opsetid(*pair) for pair in opsets.items() if pair[0] in used
        )
        proto.ir_version = max(self._proto.ir_version, 6)
        proto.metadata_props.extend(
            p for p in self._proto.metadata_props if p.key not in (DATA_INFO_KEY, TRAINING_KEY)
        )
        return proto

    def _constant(self, x: Any, dtype: DTypeLike) -> Variable:
        array = np.array(x, np.int64) if isinstance(x, list) else np.asarray(x, getattr(x, "dtype", dtype))
        return self._gs.Constant(self._name("constant"), array)

    def _name(self, kind: str) -> str:
        return f"standalone/{kind}_{next(self._numbers)}"

    def _free(self, name: str) -> str:
        """A tensor of the model that has this name gets another."""
        if any(
            port.name == name
            for port in (*self.graph.outputs, *self.graph.inputs)
            if port is not self._tensors.get(name)
        ):
            raise OnwardError(f"A column and an output would both be called {name!r}. Rename the column.")
        with suppress(KeyError):
            self._tensors[name].name = self._name(name)
        return name


def _at_least_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    own = next((entry for entry in proto.opset_import if not entry.domain), None) or proto.opset_import.add()
    if all(node.domain for node in proto.graph.node):
        own.version = max(own.version, _OPSET)
    if own.version >= _OPSET:
        return proto
    try:
        return onnx.version_converter.convert_version(proto, _OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise OnwardError(
            f"A standalone file needs opset {_OPSET}, and ONNX's converter fails ({error})."
        ) from None
