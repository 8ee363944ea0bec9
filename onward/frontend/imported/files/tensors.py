"""The tensors that a model stores: its initializers and attributes, in any graph."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import AttributeType, serde

from onward.ir import Array
from onward.runtime import Variable

# What can hold weights: a tensor, or the list of floats of a Constant node or an ai.onnx.ml op.
Payload = Any
_PAYLOADS = (AttributeType.TENSOR, AttributeType.FLOATS)
# Smaller tensors stay in the protobuf message. Shape inference reads them, and cannot if they are external.
_LARGE_BYTES = 1024
# Aligning to a cache line takes a third copy for a moment. Tensors of this size keep malloc's 16 bytes.
_HUGE_BYTES = 1 << 26


def all_graphs(model: onnx_ir.Model) -> Iterator[onnx_ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def replace_payloads(model: onnx_ir.Model, replace: Callable[[Payload], Payload]) -> None:
    """Clones of a model share their payloads, so this swaps each for another and never changes one."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            value.const_value = replace(value.const_value)
        for node in graph:
            for name, old in list(node.attributes.items()):
                if (
                    old.type in _PAYLOADS
                    and not old.is_ref()
                    and (new := replace(old.value)) is not old.value
                ):
                    node.attributes[name] = onnx_ir.Attr(name, old.type, new, doc_string=old.doc_string)


def clone(model: onnx_ir.Model) -> onnx_ir.Model:
    """A copy that shares the tensors, and remembers which files they came from."""
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy


def is_large(payload: Payload) -> bool:
    numeric = hasattr(payload, "dtype") and payload.dtype.name not in ("STRING", "UNDEFINED")
    return numeric and payload.nbytes >= _LARGE_BYTES


def description(tensor: Payload) -> dict[str, Any]:
    """The constructor arguments for another tensor that differs only in where its elements are."""
    return {key: getattr(tensor, key) for key in ("dtype", "shape", "name", "doc_string", "metadata_props")}


def aligned(array: Array) -> Array:
    """A read-only copy that compiled programs can be bound to."""
    copy = Variable.holding(array).host
    copy.flags.writeable = False
    return copy


def from_bytes(raw: Array, like: Payload) -> Payload:
    """A tensor that views `raw`. Elements of less than a byte stay packed."""
    if like.dtype.bitwidth < 8:
        return onnx_ir.PackedTensor(raw, **description(like))
    return onnx_ir.Tensor(raw.view(like.dtype.numpy()).reshape(like.shape.numpy()), **description(like))


def bytes_of(tensor: Payload) -> memoryview:
    """The inverse of `from_bytes`. Unlike `tobytes`, it does not copy an array that is contiguous."""
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return memoryview(tensor.numpy().ravel().view(np.uint8).data)


def detached(payload: Payload) -> Payload:
    """A copy that no longer refers to the parsed file, whose memory protobuf frees only as a whole."""
    if isinstance(payload, onnx_ir.StringTensor):
        return serde.deserialize_tensor(serde.serialize_tensor(payload))
    if not isinstance(payload, serde.TensorProtoTensor):
        return payload
    if not is_large(payload):
        return _SmallTensor(serde.serialize_tensor(payload))
    raw = np.frombuffer(payload.tobytes(), np.uint8)
    return from_bytes(aligned(raw) if raw.size < _HUGE_BYTES else raw, payload)


class _SmallTensor(serde.TensorProtoTensor):
    """Keeps its message, so that it is exported in the encoding that it came in, and decodes it once."""

    _array: Array | None = None

    def numpy(self) -> Array:
        if self._array is None:
            self._array = aligned(super().numpy())
        return self._array
