"""The tensors that a model stores, wherever they are: initializers and attributes, in any graph."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir
from onnx_ir import AttributeType

# What can hold weights: a tensor, or the list of floats of a Constant node or an ai.onnx.ml op.
Payload = Any
_PAYLOADS = (AttributeType.TENSOR, AttributeType.FLOATS)


def all_graphs(model: onnx_ir.Model) -> Iterator[onnx_ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def replace_payloads(model: onnx_ir.Model, replace: Callable[[Payload], Payload]) -> None:
    """Clones of a model share their payloads, so this changes the holders and never a payload itself."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type in _PAYLOADS and not attribute.is_ref():
                    new = replace(attribute.value)
                    if new is not attribute.value:
                        node.attributes[name] = onnx_ir.Attr(
                            name, attribute.type, new, doc_string=attribute.doc_string
                        )


def clone(model: onnx_ir.Model) -> onnx_ir.Model:
    """A copy that shares the tensors, and remembers which files they came from."""
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy
