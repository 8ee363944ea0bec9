"""A model file together with the results of analysing it. Editing the graph makes a new `Analysis`."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir

from onward.frontend.imported.analysis.randomness import Drop, find_drops, randomness_warning
from onward.frontend.imported.analysis.structure import data_inputs, downstream, inlined, operands, origin
from onward.frontend.imported.analysis.uses import Uses
from onward.frontend.imported.analysis.weights import Weight, array_in, find_weights, stored_values
from onward.frontend.imported.files.metadata import stored_class_names
from onward.frontend.imported.files.tensors import is_large
from onward.frontend.imported.interface import as_switch, by_name, host_array, outputs_type, port_of
from onward.frontend.imported.labels import Labels, find_labels, own_labels
from onward.frontend.imported.precision import Precision, converted
from onward.frontend.imported.text import TEXT, TextHead, Vocabulary
from onward.frontend.state import Buffer
from onward.frontend.trace import SMALL_BYTES
from onward.ir import Array, DType
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOAT64


class Analysis:
    def __init__(self, original: onnx_ir.Model, earlier: Iterable[Weight] = ()) -> None:
        """`model` is `original` with its functions inlined. Neither graph is ever changed."""
        self.original = original
        self.model = inlined(original)
        self.graph = self.model.graph
        self.uses = Uses(self.graph)
        self.nodes, self.data = self.uses.nodes, self.uses.data
        self.weights = find_weights(self.model, self.uses, {id(weight.payload): weight for weight in earlier})
        self.inputs = [port_of(value) for value in data_inputs(self.graph)]
        self.outputs = [port_of(value) for value in self.graph.outputs]
        self.several_outputs = outputs_type([port.name for port in self.outputs])
        self.labels = find_labels(self.graph)
        self.text_head = TextHead(self.model)
        # A trace's inputs: the numeric inputs of the file, and the encodings of its text inputs.
        numeric = [value for value in data_inputs(self.graph) if port_of(value).dtype not in TEXT]
        self.feeds = {str(value.name): value for value in (*numeric, *self.text_head.outputs)}
        doubles = any(port.dtype == "float64" for port in self.inputs) or any(
            weight.holder is not None and weight.dtype == FLOAT64 for weight in self.weights
        )
        self.precision = Precision(narrow_doubles=doubles)
        self.dtypes: dict[str, DType] = {
            str(value.name): self.precision.dtype(value.type.dtype.numpy())
            for value in numeric
            if isinstance(value.type, onnx_ir.TensorType)
        }
        self.vocabulary = Vocabulary()
        self.texts = [
            (value, payload)
            for value, payload in stored_values(self.graph)
            if getattr(payload, "dtype", None) == onnx_ir.DataType.STRING
        ]

    def __deepcopy__(self, memo: dict[int, object]) -> "Analysis":
        """Shares the graph, which is too deep for Python to copy, and copies the weights."""
        return Analysis(self.original, [replace(w, holder=deepcopy(w.holder, memo)) for w in self.weights])

    def host_inputs(self, given: Mapping[int | str, Any]) -> dict[str, Array]:
        """The arrays for `feeds`, from what a caller passed by position or by name."""
        inputs = by_name([port.name for port in self.inputs], given)
        for port in self.inputs:
            if port.name in self.dtypes:
                inputs[port.name] = host_array(port, inputs[port.name], self.dtypes[port.name])
            if port.name in self.switches:
                inputs[port.name] = as_switch(port, inputs[port.name])
        if self.text_head.outputs:
            inputs |= self.text_head(inputs)
        return {name: inputs[name] for name in self.feeds}

    @property
    def parameters(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.verdict.role == "parameter"]

    @property
    def has_dynamic_axes(self) -> bool:
        """Whether an input has one besides its batch axis."""
        return any(not isinstance(dim, int) for port in self.inputs for dim in (port.shape or ())[1:])

    @cached_property
    def switches(self) -> set[str]:
        """The inputs that are the condition of an If, as `use_cache_branch` is in a merged decoder."""
        through = ("Cast", "Identity", "Not", *RESHAPES)
        conditions = (origin(operands(node)[0], through) for node in self.nodes if node.op_type == "If")
        return {str(value.name) for value in conditions if value in self.feeds.values()}

    @cached_property
    def classes(self) -> Labels | None:
        """The labels in the graph, or else the names that a run stored."""
        return own_labels(self.labels) or stored_class_names(self.original) or self.labels

    @cached_property
    def large_constants(self) -> dict[onnx_ir.Value, Buffer]:
        """Constants such as quantised weights, as frozen state that all programs share and none copies."""
        held = {
            id(weight.payload) for weight in self.weights if weight.holder is not None and not weight.grid
        }
        buffers = {}
        for value, payload in stored_values(self.graph):
            # ONNX Runtime packs elements of less than a byte and NumPy does not, so those cannot be bound.
            unheld = id(payload) not in held and value.is_initializer() and is_large(payload)
            if unheld and payload.nbytes > SMALL_BYTES and payload.dtype.bitwidth >= 8:
                stored = array_in(payload)
                dtype = self.precision.dtype(stored.dtype)
                viewed = converted(stored, dtype) if stored.dtype == FLOAT64 else stored
                buffers[value] = Buffer.viewing(viewed, dtype)
                buffers[value].frozen = True
        return buffers

    @cached_property
    def drops(self) -> dict[onnx_ir.Node, Drop]:
        return find_drops(self.graph)

    @cached_property
    def randomness(self) -> str | None:
        """A warning, if the model is random in inference too."""
        return randomness_warning(self.nodes, self.drops)

    @cached_property
    def labels_as_text(self) -> set[onnx_ir.Value]:
        """The values that may hold text, which a trace represents by its number in `vocabulary`."""
        makers = [n for n in self.nodes if any(name.endswith("_strings") for name in n.attributes)]
        return downstream(self.nodes, [*(value for value, _ in self.texts), *(n.outputs[0] for n in makers)])
