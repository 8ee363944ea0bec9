"""External data: finding the files that a model names, and mapping them into memory, read-only."""

import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx_ir

from onward.errors import ModelError
from onward.frontend.imported.files.tensors import Payload, aligned, from_bytes, replace_payloads
from onward.ir import Array

_DATA_FILES = "onward.data_files"


def data_files(model: onnx_ir.Model) -> dict[Path, os.stat_result]:
    """The real path of each file that the model's external data came from, and its status at the time."""
    return dict(model.meta.get(_DATA_FILES, {}))


def check_data_unchanged(model: onnx_ir.Model) -> None:
    """A mapping shows later writes to its file. It survives if the file is deleted or renamed over."""
    for file, then in data_files(model).items():
        with suppress(OSError):
            now = file.stat()
            if os.path.samestat(now, then) and (now.st_size, now.st_mtime) != (then.st_size, then.st_mtime):
                raise ModelError(
                    f"{file} has changed since the model was loaded, and the model reads its weights from "
                    "that file. Load the model again."
                )


def map_external_data(model: onnx_ir.Model, path: Path | None) -> None:
    # onnx-ir's own mapping refuses the links of a download cache, and opens the file once for each tensor.
    mapped: dict[str, Array] = {}
    files = model.meta[_DATA_FILES] = {}

    def in_memory(tensor: Payload) -> Payload:
        if not isinstance(tensor, onnx_ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        if location not in mapped:
            file = _locate(location, path)
            files[file] = file.stat()
            mapped[location] = _map(file)
        return _view(tensor, mapped[location])

    replace_payloads(model, in_memory)


def _locate(location: str, model: Path | None) -> Path:
    if model is None:
        raise ModelError(
            f"The model keeps weights in the external data file {location!r}, and a ModelProto does not say "
            "in which folder. Give the path of the .onnx file."
        )
    # In a Hugging Face cache the model and its data are both links into one folder of blobs.
    folders = (model.parent.resolve(), model.resolve().parent)
    relative = PureWindowsPath(location)  # takes both kinds of slash
    outside = ModelError(
        f"{model} points to external data outside its folder ({location!r}), which is never read. "
        "If you trust it, put the data in the model's folder and save the model again."
    )
    if relative.anchor or ".." in relative.parts or "\0" in location:
        raise outside
    for folder in folders:
        try:
            file = folder.joinpath(*relative.parts).resolve()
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


def _view(tensor: onnx_ir.ExternalTensor, content: Array) -> Payload:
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
    # onnx.save packs tensors without padding, so floats may follow an odd number of bytes.
    return from_bytes(aligned(raw) if start % max(tensor.dtype.bitwidth // 8, 1) else raw, tensor)
