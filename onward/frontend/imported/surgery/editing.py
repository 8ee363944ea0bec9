"""Adding weights and nodes to a file's graph, in its own opset and under names that are free."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir

from onward.frontend.imported.analysis.structure import tensor_names
from onward.frontend.imported.files.tensors import aligned, clone
from onward.frontend.trace import unused_name
from onward.ir import Array

_OLDEST_OPSET = 7


class Editor:
    def __init__(self, model: onnx_ir.Model) -> None:
        """Works on a copy, `model`, so that a failed change leaves nothing behind."""
        self.model = clone(model)
        self.graph = self.model.graph
        self._taken = tensor_names(self.graph) | {str(node.name) for node in self.graph.all_nodes()}
        self._new_weights: list[onnx_ir.Value] = []

    def weight(self, name: str, array: Array) -> onnx_ir.Value:
        """A new initializer. `finish` adds it, as the weight that it replaces may still have the name."""
        tensor = onnx_ir.Tensor(aligned(array), name=name)
        value = onnx_ir.Value(
            name=name, type=onnx_ir.TensorType(tensor.dtype), shape=tensor.shape.copy(), const_value=tensor
        )
        self._new_weights.append(value)
        return value

    def node(self, op: str, inputs: Sequence[onnx_ir.Value], name: str, **attrs: Any) -> onnx_ir.Value:
        opsets = self.model.opset_imports
        opsets[""] = max(opsets.get("", 0), _OLDEST_OPSET) if opsets.get("", 1) == 1 else opsets[""]
        output = onnx_ir.Value(name=unused_name(name, self._taken))
        label = unused_name(f"/head/{op}", self._taken)
        self._taken |= {str(output.name), label}
        self.graph.append(onnx_ir.node(op, inputs, attrs, outputs=[output], name=label))
        return output

    def mean(self, x: onnx_ir.Value, axes: Sequence[int], name: str) -> onnx_ir.Value:
        if self.model.opset_imports.get("", 0) < 18:
            return self.node("ReduceMean", [x], name, axes=list(axes), keepdims=0)
        stored_axes = self.weight(f"{name}_axes", np.array(axes, np.int64))
        return self.node("ReduceMean", [x, stored_axes], name, keepdims=0)

    def finish(self) -> onnx_ir.Model:
        taken = tensor_names(self.graph)
        for value in self._new_weights:
            if value.uses():
                value.name = unused_name(str(value.name), taken)
                taken.add(value.name)
                self.graph.register_initializer(value)
                if self.model.ir_version < 4:  # where every initializer is also an input
                    self.graph.inputs.append(value)
        return self.model
