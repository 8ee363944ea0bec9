"""Text never enters a compiled graph. Text inputs are encoded on the host, and labels travel as numbers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir

from onward.errors import DataError, ModelError, UnsupportedError
from onward.frontend.imported.analysis.structure import data_inputs, live_nodes, operands
from onward.frontend.imported.files.protos import model_proto
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.surgery.editing import extract
from onward.ir import Array
from onward.ir.ort import onnxruntime, open_session, plain_options
from onward.ir.reading import SourceNode

TEXT = ("string", "map")
_MAKE_NUMBERS = frozenset(
    """CastMap CategoryMapper DictVectorizer Equal OneHotEncoder RegexFullMatch Shape Size
    TfIdfVectorizer""".split()  # noqa: SIM905
)


class TextHead:
    """The nodes that turn a model's text inputs into numbers. ONNX Runtime runs them unchanged."""

    def __init__(self, model: onnx_ir.Model) -> None:
        self._model = model
        self.nodes: set[onnx_ir.Node] = set()
        self.outputs: list[onnx_ir.Value] = []
        text = {value for value in data_inputs(model.graph) if port_of(value).dtype in TEXT}
        for node in live_nodes(model.graph) if text else ():
            if node.graph is model.graph and not text.isdisjoint(operands(node)):
                self.nodes.add(node)
                if _makes_numbers(node):
                    self.outputs.extend(node.outputs)
                else:
                    text.update(node.outputs)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        feeds = {port.name: _as_fed(inputs[port.name], port.type) for port in self._session.get_inputs()}
        try:
            arrays = self._session.run(None, feeds)
        except Exception as error:  # ORT's errors share no base class
            raise DataError(f"The model cannot take this text: {error}") from None
        return {str(value.name): array for value, array in zip(self.outputs, arrays, strict=True)}

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        head = model_proto(extract(self._model, [str(value.name) for value in self.outputs]))
        try:
            return open_session(head, plain_options(threads=1))
        except Exception as error:
            raise UnsupportedError(f"ONNX Runtime cannot run the nodes that read text: {error}") from None


def _makes_numbers(node: onnx_ir.Node) -> bool:
    if node.op_type == "Cast":
        return bool(node.attributes["to"].value != onnx_ir.DataType.STRING)
    if node.op_type == "LabelEncoder":
        table = node.attributes.get("values_tensor")
        is_text = table is not None and table.as_tensor().dtype == onnx_ir.DataType.STRING
        return not is_text and "values_strings" not in node.attributes
    return node.op_type in _MAKE_NUMBERS


def _as_fed(given: Any, type_: str) -> Any:
    if type_ == "tensor(string)":
        return as_text(np.asarray(given)).astype(object)
    return np.asarray(given, {"tensor(double)": np.float64}.get(type_)) if "map" not in type_ else given


def as_text(array: Array) -> Array:
    """Unicode, from bytes or from objects of any kind."""
    if array.dtype.kind == "U":
        return array
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
    return np.array(texts, str).reshape(array.shape)


class Vocabulary:
    """Assigns an integer to each string that a model holds, such as the name of a class."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def encode(self, texts: Array | Sequence[str] | str) -> Array:
        array = as_text(np.asarray(texts))
        codes = [self._codes.setdefault(str(text), len(self._codes)) for text in array.flat]
        return np.array(codes, np.int64).reshape(array.shape)

    def decode(self, codes: Array) -> Array:
        if codes.dtype != np.int64 or not ((codes >= 0) & (codes < len(self._codes))).all():
            raise ModelError("The file declares an output of text, but computes numbers. Export it again.")
        return np.array(list(self._codes), object)[codes]

    def encode_attributes(self, source: SourceNode) -> None:
        for name, held in source.attrs.items():
            is_table = isinstance(held, np.ndarray) and held.dtype.kind in "OUS"
            if is_table or name.endswith(("_string", "_strings")):
                source.attrs[name] = self.encode(held)
