"""Reading a model from a path, a ModelProto or a graphsurgeon Graph."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
from google.protobuf.message import DecodeError

from onward.errors import ModelError
from onward.frontend.imported.analysis.torch_hints import rename_clashing_results
from onward.frontend.imported.files.external import map_external_data
from onward.frontend.imported.files.protos import model_of
from onward.frontend.imported.files.tensors import detached, replace_payloads
from onward.frontend.imported.files.validation import MAX_NESTING, check_graph, check_proto

# A path, an onnx.ModelProto or an onnx_graphsurgeon.Graph; the last is not a dependency.
Source = str | os.PathLike[str] | onnx.ModelProto | Any

# The contents of a run's folder. Loading such a folder loads its model.
MODEL_FILE, METRICS_FILE, CHECKPOINT_FOLDER = "model.onnx", "metrics.jsonl", "checkpoint"

_MAX_PROTO_BYTES = (1 << 31) - 1
_RETIRED = ("broadcast", "consumed_inputs", "is_test")
_FETCH_AGAIN = "Fetch or export it again."
_CONVERT = "Convert it to ONNX first."
# The offset and the magic bytes of each, what it is, and what to do.
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the real file."),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint", "Unpack or convert it first."),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model", _CONVERT),
    (0, b"\x80", "a Python pickle", _CONVERT),
    (0, b"GGUF", "a GGUF file", _CONVERT),
    (0, b"<", "a web page or another XML text", "Download the raw file."),
    (4, b"TFL3", "a TensorFlow Lite model", _CONVERT),
    (4, b"ORTM", "a model in ONNX Runtime's .ort format", "Use the .onnx file that it was made from."),
    (8, b'{"', "a safetensors file, which holds weights but no graph", "Give the .onnx file."),
)


def read_model(source: Source) -> onnx_ir.Model:
    """The model, checked and with its nodes in order. `source` is not changed.

    Each tensor is held once, as a read-only array: mapped if it is external data, and otherwise in memory.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and any(os.path.exists(path / name) for name in (METRICS_FILE, CHECKPOINT_FOLDER)):  # noqa: PTH110
        path /= MODEL_FILE
    label = "The model" if path is None else str(path)
    proto = _copy(source) if path is None else _parse(path)
    try:
        check_proto(proto)
        proto = _upgraded(proto)
        rename_clashing_results(proto)
        model = model_of(proto)
        check_graph(model)
        replace_payloads(model, detached)
    except (ValueError, onnx_ir.serde.SerdeError) as error:
        raise ModelError(f"{label} cannot be read: {_root_cause(error)}") from None
    map_external_data(model, path)
    return model


def _upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Before opset 7, ops had attributes that no runtime reads any more, such as `broadcast`."""
    is_old = any(entry.domain in ("", "ai.onnx") and entry.version < 7 for entry in proto.opset_import)
    if not (is_old and any(a.name in _RETIRED for node in proto.graph.node for a in node.attribute)):
        return proto
    try:
        return onnx.version_converter.convert_version(proto, 7)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(f"ONNX's converter cannot bring it to opset 7 ({error}). Export it again.") from None


def _copy(source: Any) -> onnx.ModelProto:
    if type(source).__module__.startswith("onnx_graphsurgeon") and hasattr(source, "nodes"):
        import onnx_graphsurgeon  # type: ignore[import-not-found, import-untyped, unused-ignore]

        source = onnx_graphsurgeon.export_onnx(source)
    if not isinstance(source, onnx.ModelProto):
        raise ModelError(
            f"A model is a path, an onnx.ModelProto or a graphsurgeon Graph, not a {type(source).__name__}."
        )
    return deepcopy(source)


def _parse(path: Path) -> onnx.ModelProto:
    content = _content(path)
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{path} nests subgraphs deeper than the limit of {MAX_NESTING}.") from None
        raise ModelError(f"{path} {_diagnosis(content)}") from None
    # The opsets follow the graph, so a file that was cut between the two still parses.
    if not proto.ir_version or not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(f"{path} {_diagnosis(content)}")
    return proto


def _content(path: Path) -> bytes:
    try:
        if path.is_dir():
            found = ", ".join(sorted(file.name for file in path.glob("*.onnx"))) or "it holds none"
            raise ModelError(f"{path} is a folder. Name an .onnx file in it ({found}).")
        if path.stat().st_size > _MAX_PROTO_BYTES:
            raise ModelError(
                f"{path} is over 2 GB, which no ONNX file is. If it holds external data, give the .onnx file."
            )
        with path.open("rb") as file:
            # read(n) allocates n bytes at once, so the limit is only for pipes and devices.
            return file.read(None if path.is_file() else _MAX_PROTO_BYTES)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _diagnosis(content: bytes) -> str:
    if not content:
        return f"is empty. {_FETCH_AGAIN}"
    for offset, magic, what, advice in _OTHER_FORMATS:
        if content.startswith(magic, offset):
            return f"is not an ONNX model but {what}. {advice}"
    if content.startswith(b"\x08"):  # the tag of ir_version, the first field of a model
        return f"is cut off or damaged: its {len(content):,} bytes are no whole ONNX model. {_FETCH_AGAIN}"
    return f"is not an ONNX model. {_CONVERT}"


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition(" Original declaration")[0]
