"""Opening an ONNX Runtime session for a graph."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from weakref import WeakSet

import numpy as np
import onnx

from onward.ir import Array, Graph
from onward.ir.ort import ON_CPU, onnxruntime, open_session, plain_options
from onward.ir.writing import fill, outline
from onward.runtime import profiling

# Larger literals are handed over beside the model: that saves copies, and protobuf stops at 2 GB.
_INLINE_BYTES = 1 << 22
_open: WeakSet[onnxruntime.InferenceSession] = WeakSet()


def session_for(
    graph: Graph,
    threads: int,
    *,
    spin: bool,
    providers: Sequence[object] = ON_CPU,
    entries: Mapping[str, str] | None = None,
    link: Callable[[Graph, onnxruntime.SessionOptions], Graph] | None = None,
) -> onnxruntime.InferenceSession:
    """`spin` keeps its threads awake between runs."""
    _share_one_arena()
    options = plain_options(threads)
    for key, entry in {"session.use_env_allocators": "1", **(entries or {})}.items():
        options.add_session_config_entry(key, entry)
    # ORT's own plans keep dead buffers for later tensors of the same size, which raises the peak.
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False
    if not spin:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    profiler = profiling.active.get()
    model, arrays = outline(link(graph, options) if link else graph)
    large = _place_literals(model, arrays)
    if large:
        options.add_external_initializers(list(large), list(large.values()))
    opener = profiler.open_session if profiler else open_session
    session = opener(model, options, providers)
    _open.add(session)
    return session


def _keep_inherited_sessions() -> None:
    """In a forked child they still run, but closing one would wait for ever for the parent's threads."""
    for session in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


@cache
def _share_one_arena() -> None:
    """Sessions run one at a time, so all shapes and modes can use the same scratch memory."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    settings = onnxruntime.OrtArenaCfg({})
    onnxruntime.create_and_register_allocator(memory, settings)


def _place_literals(model: onnx.ModelProto, arrays: Mapping[str, Array]) -> dict[str, onnxruntime.OrtValue]:
    """Puts the small ones into the model, and returns the large ones."""
    large = {}
    for initializer in model.graph.initializer:
        array = arrays[initializer.name]
        if array.dtype.kind in "fiu" and array.nbytes > _INLINE_BYTES:
            large[initializer.name] = onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            initializer.data_location = onnx.TensorProto.EXTERNAL
            for key, entry in {"location": "in-memory", "offset": 0, "length": array.nbytes}.items():
                initializer.external_data.add(key=key, value=str(entry))
        else:
            fill(initializer, array)
    return large
