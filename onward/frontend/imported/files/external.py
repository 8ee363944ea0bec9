"""External data: finding the files that a model names, and mapping them into memory, read-only."""

from pathlib import Path, PureWindowsPath

import numpy as np
import onnx_ir

from onward.errors import ModelError
from onward.frontend.imported.files.tensors import Payload, replace_payloads
from onward.ir import Array

_DATA_FILES = "onward.data_files"


def data_files(model: onnx_ir.Model) -> frozenset[Path]:
    """The real paths of the files that the model's external data came from."""
    return frozenset(model.meta.get(_DATA_FILES, ()))


def map_external_data(model: onnx_ir.Model, path: Path | None) -> None:
    # onnx-ir's own mapping refuses the links of a download cache, and opens the file once for each tensor.
    mapped: dict[str, Array] = {}
    files: set[Path] = set()

    def in_memory(tensor: Payload) -> Payload:
        if not isinstance(tensor, onnx_ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        if location not in mapped:
            file = _locate(location, path)
            files.add(file)
            mapped[location] = _map(file)
        return _view(tensor, mapped[location])

    replace_payloads(model, in_memory)
    model.meta[_DATA_FILES] = files


def _locate(location: str, model: Path | None) -> Path:
    if model is None:
        raise ModelError(
            f"The model keeps weights in the external data file {location!r}, and a ModelProto does not say "
            "in which folder. Give the path of the .onnx file."
        )
    # In a Hugging Face cache the model and its data are both links into one folder of blobs.
    folders = (model.parent.resolve(), model.resolve().parent)
    either_system = PureWindowsPath(location)
    outside = ModelError(
        f"{model} points to external data outside its folder ({location!r}), which is never read. "
        "If you trust it, put the data in the model's folder and save the model again."
    )
    if either_system.anchor or ".." in either_system.parts or "\0" in location:
        raise outside
    for folder in folders:
        try:
            file = folder.joinpath(*either_system.parts).resolve()
            if not any(file.is_relative_to(allowed) for allowed in folders):
                raise outside
            if file.is_file():
                return file
        except (OSError, RuntimeError) as error:  # a loop of links, or a name that is too long
            raise ModelError(f"Cannot open {location!r}, the external data of {model}: {error}.") from None
    raise ModelError(
        f"{model} keeps its weights in the external data file {location!r}, which is missing. "
        "Put that file beside the model."
    )


def _map(file: Path) -> Array:
    try:
        content = np.asarray(np.memmap(file, np.uint8, "r")) if file.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise ModelError(f"Cannot read the external data file {file}: {error.strerror}.") from None
    if content[:23].tobytes() == b"version https://git-lfs":
        raise ModelError(f"{file} is a Git LFS pointer. Run `git lfs pull` to fetch the real file.")
    return content


def _view(tensor: onnx_ir.ExternalTensor, content: Array) -> onnx_ir.TensorProtocol:
    start = tensor.offset or 0
    if tensor.dtype == onnx_ir.DataType.STRING or start < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(
            f"The place of {tensor.name!r} in the external data file {tensor.location} does not fit its "
            "type and shape. Export the model again."
        )
    if start + tensor.nbytes > content.size:
        raise ModelError(
            f"The external data file {tensor.location} is cut short: it has {content.size:,} bytes, and "
            f"{tensor.name!r} ends at byte {start + tensor.nbytes:,}. Fetch it again."
        )
    raw = content[start : start + tensor.nbytes]
    if tensor.dtype.bitwidth < 8:
        return onnx_ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape, name=tensor.name)
    elements = raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return onnx_ir.Tensor(
        elements, name=tensor.name, doc_string=tensor.doc_string, metadata_props=tensor.metadata_props
    )
