"""The names that a glob can match for a weight or a node: its own, and those of the layers around it."""

import re
from collections.abc import Container, Iterable

import onnx_ir

from onward.frontend.imported.analysis.structure import label_of
from onward.frontend.imported.analysis.torch_hints import module_path
from onward.frontend.imported.analysis.weights import Weight


def readers_of(weight: Weight, data: Container[onnx_ir.Value]) -> list[onnx_ir.Node]:
    """The nodes that read a weight, up to and including the first that also see `data`."""
    found = dict.fromkeys(node for node, _ in weight.attributes)
    pending = list(weight.values)
    while pending:
        for node in pending.pop().consumers():
            if node not in found and node.op_type not in ("Shape", "Size"):
                found[node] = None
                pending.extend(output for output in node.outputs if output not in data)
    return list(found)


def names_of_node(node: onnx_ir.Node) -> set[str]:
    return _with_layers([label_of(node), module_path(node)])


def names_of_weight(weight: Weight, data: Container[onnx_ir.Value]) -> set[str]:
    readers = readers_of(weight, data)
    aliases = [str(node.outputs[0].name) for node in readers if node.op_type == "Identity"]
    return _with_layers([weight.name, *aliases]).union(*map(names_of_node, readers))


def _with_layers(names: Iterable[str]) -> set[str]:
    """`a.b` belongs to the layer `a`, and `a.*` finds the layer `a` itself."""
    found = set()
    for name in filter(None, names):
        found |= {name, f"{name}."} | {name[: end.start()] for end in re.finditer(r"(?<=.)[./]", name)}
    return found
