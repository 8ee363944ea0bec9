"""Opens a segment on ONNX Runtime's CUDA provider, and finds out what ORT has left on the CPU."""

import warnings
from collections import Counter
from functools import cache, partial
from typing import NamedTuple

from onward.backends.backend import is_checking
from onward.backends.cuda.gpu import Gpu
from onward.backends.cuda.launcher.library import load_library
from onward.backends.cuda.probe import INSTALL, PROVIDER
from onward.errors import OnwardError, OnwardWarning
from onward.ir import Graph
from onward.ir.bodies import is_random, nested_nodes
from onward.ir.ops.kernel import KERNEL
from onward.ir.ort import onnxruntime
from onward.runtime.program import RUN_ERRORS, failure_reason
from onward.runtime.session import session_for

# The arithmetic on shapes that orders in-place writes. It touches no data, and belongs on the CPU.
_SHAPE_OPS = frozenset({"Concat", "Shape"})
# From this position on, a CUDA kernel reads its operands on the host.
_HOST_OPERANDS = {"NonZero": 0} | dict.fromkeys(("CumSum", "Mod", "OneHot", "Pad", "Slice", "Trilu"), 1)
_RECORD = {"session.record_ep_graph_assignment_info": "1"}
# A captured graph keeps the addresses of its temporaries, so no other session may be given them. And the
# shared arena never shrinks, so it would keep all the memory that the self-check's standard ops have needed.
_OWN_ARENA = {"session.use_env_allocators": "0"}


class GpuSession(NamedTuple):
    session: onnxruntime.InferenceSession
    replays: bool
    inputs_on_cpu: list[str]


def open_on_gpu(graph: Graph, gpu: Gpu, threads: int, *, replay: bool, profiled: bool) -> GpuSession:
    """With `replay`, the segment is captured as a CUDA graph if it has no control flow and no CPU work."""
    gpu.finish()  # the new session's constants may land where the last step has its temporaries
    _share_one_arena(gpu.index)
    open_ = partial(_open, graph, gpu, threads, profiled=profiled)
    session = open_(replay=False)
    if on_cpu := _ops_on_cpu(session):
        listed = ", ".join(f"{op} ({count})" for op, count in sorted(on_cpu.items()))
        _warn(f"These ops have no CUDA kernel for their types and run on the CPU, which is slow: {listed}.")
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    inputs_on_cpu = [each.name for each, memory in places if memory.name != "Cuda"]
    if replay and not on_cpu and not inputs_on_cpu and not _needs_host(graph):
        try:
            return GpuSession(open_(replay=True), True, [])
        except RUN_ERRORS as error:
            warn_of_failed_capture(failure_reason(error))
    return GpuSession(session, False, inputs_on_cpu)


def warn_of_failed_capture(reason: str) -> None:
    _warn(f"A step cannot be captured as a CUDA graph, and runs more slowly without: {reason}")


def _warn(message: str) -> None:
    if not is_checking.get():
        warnings.warn(message, OnwardWarning, stacklevel=3)


def _open(
    graph: Graph, gpu: Gpu, threads: int, *, replay: bool, profiled: bool
) -> onnxruntime.InferenceSession:
    options = {
        "device_id": str(gpu.index),
        "user_compute_stream": str(int(gpu.stream.handle)),
        "enable_cuda_graph": str(int(replay)),
    }
    entries = ({} if replay else _RECORD) | (_OWN_ARENA if replay or is_checking.get() else {})
    providers = [(PROVIDER, options), "CPUExecutionProvider"]
    session = session_for(
        graph,
        threads,
        spin=False,
        profiled=profiled,
        providers=providers,
        entries=entries,
        link=_with_launcher,
    )
    if PROVIDER not in session.get_providers():  # ORT only logs this
        raise OnwardError(
            f"ONNX Runtime cannot load its CUDA provider, for lack of CUDA's libraries. {INSTALL}"
        )
    return session


def _with_launcher(graph: Graph, options: onnxruntime.SessionOptions) -> Graph:
    if any(node.op == KERNEL for node in nested_nodes(graph)):
        options.register_custom_ops_library(str(load_library().path))
    return graph


def _ops_on_cpu(session: onnxruntime.InferenceSession) -> Counter[str]:
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
    return Counter(
        node.op_type for part in parts for node in part.get_nodes() if node.op_type not in _SHAPE_OPS
    )


def _needs_host(graph: Graph) -> bool:
    """A random op gets its seed from the host at each launch, so a replay would repeat its numbers."""
    nodes = [node for node in graph.nodes if node.op in _HOST_OPERANDS]
    on_host = [x for node in nodes for x in node.inputs[_HOST_OPERANDS[node.op] :] if x is not None]
    varies = any("captured" in node.attrs or is_random(node) for node in graph.nodes)
    return varies or not all(x.static for x in on_host)


@cache
def _share_one_arena(index: int) -> None:
    """As on the CPU, sessions run one at a time and can use the same scratch memory."""
    kind, default = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    memory = onnxruntime.OrtMemoryInfo("Cuda", kind, index, default)
    onnxruntime.create_and_register_allocator_v2(PROVIDER, memory, {}, onnxruntime.OrtArenaCfg({}))
