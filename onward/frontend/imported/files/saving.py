"""Writing a model to disk, one tensor at a time.

The files appear whole or not at all, and never replace the external data that the model is mapped from.
onnx-ir's own `save` is not used: it builds a single file in memory, and replaces the data before the graph.
"""

import itertools
import os
import secrets
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir
from onnx.external_data_helper import ExternalDataInfo

from onward.errors import OnwardError
from onward.frontend.imported.files.external import check_data_unchanged, data_files
from onward.frontend.imported.files.protos import model_proto
from onward.frontend.imported.files.tensors import (
    Payload,
    bytes_of,
    clone,
    description,
    is_large,
    replace_payloads,
)

# A protobuf message holds 2 GB. The margin is for metadata that other tools may add.
_MAX_INLINE_BYTES = (1 << 31) - (1 << 26)
_ALIGNMENT = 64


def write_model(model: onnx_ir.Model, path: str | os.PathLike[str]) -> None:
    """Weights go to `<path>.data` if the model was read with external data, or is over 2 GB."""
    target, sources = Path(path), data_files(model)
    if target.resolve() in sources:
        raise OnwardError(f"{target} holds the external data of the loaded model. Export under another name.")
    check_data_unchanged(model)
    data_path = _data_path(target, sources)
    proto, tensors = _without_large_tensors(model, data_path.name)
    with writing(path) as main, ExitStack() as later:
        if (
            sources
            or proto.ByteSize() + sum(tensor.nbytes for tensor in tensors.values()) > _MAX_INLINE_BYTES
        ):
            data = later.enter_context(replacing(data_path))
            for offset, tensor in tensors.items():
                data.seek(offset)
                data.write(bytes_of(tensor))
            main.write(proto.SerializeToString())
        else:
            for piece in _with_tensors(proto, tensors):
                main.write(piece if isinstance(piece, bytes) else bytes_of(piece))
        main.flush()  # a full disk must show before either file is replaced
        check_data_unchanged(model)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `replacing`, but creates the folder and explains a failure to the user."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise OnwardError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _data_path(target: Path, sources: Container[Path]) -> Path:
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    candidates = (target.with_name(target.name + suffix) for suffix in suffixes)
    return next(candidate for candidate in candidates if candidate.resolve() not in sources)


def _without_large_tensors(model: onnx_ir.Model, location: str) -> tuple[onnx.ModelProto, dict[int, Payload]]:
    """The model with its large tensors marked as external data, and those tensors by their offsets."""
    tensors: dict[int, Payload] = {}
    end = 0

    def move(tensor: Payload) -> Payload:
        nonlocal end
        if not is_large(tensor):
            return tensor
        offset = end + -end % _ALIGNMENT
        tensors[offset], end = tensor, offset + tensor.nbytes
        return onnx_ir.ExternalTensor(location, offset, tensor.nbytes, **description(tensor))

    moved = clone(model)
    replace_payloads(moved, move)
    return model_proto(moved), tensors


def _with_tensors(message: Any, tensors: Mapping[int, Payload]) -> list[bytes | Payload]:
    """The serialized message in pieces, with each external tensor inline again but not yet read.

    Protobuf can only serialize a whole message, in memory. Its format is a plain sequence of fields, though,
    so the fields that lead to a tensor are framed here, and protobuf serializes the others.
    """
    if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
        tensor = tensors[ExternalDataInfo(message).offset or 0]
        message.ClearField("external_data")
        message.ClearField("data_location")
        return [message.SerializeToString(), *_framed(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [tensor])]
    if b"location" not in (whole := message.SerializeToString()):  # a key that all external data has
        return [whole]
    pieces = []
    for field, held in message.ListFields():
        if field.message_type is None:
            pieces.append(type(message)(**{field.name: held}).SerializeToString())
        else:
            for item in held if field.is_repeated else [held]:
                pieces += _framed(field.number, _with_tensors(item, tensors))
    return pieces


def _framed(field: int, pieces: list[bytes | Payload]) -> list[bytes | Payload]:
    """A length-delimited protobuf field: its tag, its length and its content."""
    length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    return [_varint(field << 3 | 2) + _varint(length), *pieces]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
