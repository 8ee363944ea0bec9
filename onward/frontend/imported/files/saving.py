"""Writing a model to disk: whole or not at all, and never over the external data that it came from."""

import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx_ir

from onward.errors import OnwardError
from onward.frontend.imported.files.external import data_files
from onward.frontend.imported.files.protos import model_proto
from onward.frontend.imported.files.tensors import Payload, clone, replace_payloads

__all__ = ["replacing", "write_model", "writing"]

# Protobuf holds 2 GB; the rest is room for the nodes.
_MAX_INLINE_BYTES = (1 << 31) - (1 << 26)
# Shape inference reads small tensors, and cannot when they are external.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64


def write_model(model: onnx_ir.Model, path: str | os.PathLike[str]) -> None:
    """Weights go to `<path>.data` if the model was read with external data, or is over 2 GB."""
    target = Path(path)
    sources = data_files(model)
    if target.resolve() in sources:
        raise OnwardError(f"{target} holds the external data of the loaded model. Export under another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            main = files.enter_context(replacing(target))
            if sources or _stored_bytes(model) > _MAX_INLINE_BYTES:
                data_path = _data_path(target, sources)
                model = _move_out(model, files.enter_context(replacing(data_path)), data_path.name)
            main.write(model_proto(model).SerializeToString())
            main.flush()  # a full disk must show before either file is replaced
    except OSError as error:
        raise OnwardError(f"Cannot write {target}: {error.strerror}. Choose another path.") from None


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file for the user, in a folder that need not exist yet."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise OnwardError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _data_path(target: Path, sources: frozenset[Path]) -> Path:
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    candidates = (target.with_name(target.name + suffix) for suffix in suffixes)
    return next(candidate for candidate in candidates if candidate.resolve() not in sources)


def _size(payload: Payload) -> int:
    movable = hasattr(payload, "dtype") and payload.dtype != onnx_ir.DataType.STRING
    return int(payload.nbytes) if movable else 0


def _stored_bytes(model: onnx_ir.Model) -> int:
    sizes = []

    def count(payload: Payload) -> Payload:
        sizes.append(_size(payload))
        return payload

    replace_payloads(model, count)
    return sum(sizes)


def _move_out(model: onnx_ir.Model, file: BinaryIO, location: str) -> onnx_ir.Model:
    def move(tensor: Payload) -> Payload:
        if _size(tensor) < _MIN_EXTERNAL_BYTES:
            return tensor
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        tensor.tofile(file)
        return onnx_ir.ExternalTensor(
            location,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )

    moved = clone(model)
    replace_payloads(moved, move)
    return moved
