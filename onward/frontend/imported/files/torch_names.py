"""Fixes files where PyTorch's exporter gave a node's output the name of a weight, such as `mean`."""

import re

import onnx

from onward.frontend.imported.analysis.torch_hints import CALL
from onward.frontend.trace import unused_name


def rename_clashing_results(proto: onnx.ModelProto) -> None:
    """The weight keeps its name. The FX call in a node's metadata says which of the two the node reads."""
    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    taken = {name for node in graph.node for name in node.output}
    if proto.producer_name != "pytorch" or weights.isdisjoint(taken):
        return
    taken |= weights | {value.name for value in graph.input}
    renamed: dict[str, str] = {}
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in renamed and not _reads_weight(node, name):
                node.input[position] = renamed[name]
        for position, name in enumerate(node.output):
            if name in weights:
                node.output[position] = renamed[name] = unused_name(name, taken)
                taken.add(renamed[name])
    for output in graph.output:
        output.name = renamed.get(output.name, output.name)
    for stale in [value for value in graph.value_info if value.name in renamed]:
        graph.value_info.remove(stale)


def _reads_weight(node: onnx.NodeProto, name: str) -> bool:
    call = next((entry.value for entry in node.metadata_props if entry.key == CALL), "")
    arguments = set(re.findall(r"%(\w+)", call.partition("args =")[2]))
    reads_weight = not arguments.isdisjoint((f"b_{name}", f"c_{name}", f"p_{name}"))
    if reads_weight == (name in arguments):
        raise ValueError(
            f"a weight and a result are both called {name!r}. Rename the weight and export again."
        )
    return reads_weight
