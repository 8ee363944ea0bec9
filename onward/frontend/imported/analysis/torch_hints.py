"""Reads the metadata that PyTorch's exporters record about the original module."""

import re

import onnx
import onnx_ir

from onward.frontend.trace import unused_name

_CALL = "pkg.torch.onnx.fx_node"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SCOPES = "pkg.torch.onnx.name_scopes"
_SIGNATURE_ENTRY = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_PADDED_EMBEDDING = re.compile(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d{1,18})\b")
_KINDS = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}

KEEP_EVERYTHING = (
    "To keep every weight, BatchNorm and Dropout, export `model.train()` from PyTorch with optimize=False, "
    "or with dynamo=False, training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False."
)


class TorchHints:
    def __init__(self, model: onnx_ir.Model) -> None:
        self.exported = model.producer_name == "pytorch"
        entries = _SIGNATURE_ENTRY.findall(model.graph.metadata_props.get(_SIGNATURE, ""))
        self.kinds = {name: _KINDS[kind] for kind, name in entries}
        self.lists_parameters = "parameter" in self.kinds.values()

    def kind(self, value: onnx_ir.Value) -> str | None:
        return self.kinds.get(str(value.name)) if value.is_initializer() else None


def called_layer(node: onnx_ir.Node) -> str:
    """The name of the submodule that made the node, if the newer exporter recorded it."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, ""))
    return str(scopes[-2]) if len(scopes) > 1 else ""


def is_detach(node: onnx_ir.Node) -> bool:
    """ONNX cannot stop a gradient, but the newer exporter notes that an Identity stands for `detach`."""
    return "target=torch.ops.aten.detach." in node.metadata_props.get(_CALL, "")


def padding_index(node: onnx_ir.Node) -> int | None:
    """An Embedding's `padding_idx`, the row that never trains, if the newer exporter recorded it."""
    found = _PADDED_EMBEDDING.search(node.metadata_props.get(_CALL, ""))
    return int(found[1]) if found else None


def module_path(node: onnx_ir.Node) -> str:
    """The name of the layer that made the node, as `named_modules` spells it; empty if unknown."""
    if not (node.name or "").startswith("/"):
        return called_layer(node)
    # The older exporter repeats a container's name in those of its items: /layer1/layer1.0/conv1/Conv.
    parts = str(node.name).split("/")[1:-1]
    return ".".join(
        part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")
    )


def rename_clashing_results(proto: onnx.ModelProto) -> None:
    """Fixes files in which the exporter gave a node's output the name of a weight, such as `mean`.

    The weight keeps its name. The FX call in a node's metadata says which of the two the node reads.
    """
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
    call = next((entry.value for entry in node.metadata_props if entry.key == _CALL), "")
    arguments = set(re.findall(r"%(\w+)", call.partition("args =")[2]))
    reads_weight = not arguments.isdisjoint((f"b_{name}", f"c_{name}", f"p_{name}"))
    if reads_weight == (name in arguments):
        raise ValueError(
            f"a weight and a result are both called {name!r}. Rename the weight and export again."
        )
    return reads_weight
