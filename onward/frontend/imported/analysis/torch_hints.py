"""Reads the metadata that PyTorch's exporters record about the original module."""

import re

import onnx_ir

CALL = "pkg.torch.onnx.fx_node"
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
    return "target=torch.ops.aten.detach." in node.metadata_props.get(CALL, "")


def padding_index(node: onnx_ir.Node) -> int | None:
    """An Embedding's `padding_idx`, the row that never trains, if the newer exporter recorded it."""
    found = _PADDED_EMBEDDING.search(node.metadata_props.get(CALL, ""))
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
