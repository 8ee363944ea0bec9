"""A stand-in for a GPU, under which all of Onward's own CUDA code runs.

Its memory is a separate, poisoned piece of the host's, its streams do their work at once, and its sessions
are the CPU provider's. So it checks what is copied, bound and restored, but not how streams are ordered.
It has the known faults of ONNX Runtime's CUDA provider: those of its kernels are in `kernel_faults`.
"""

import ctypes
import enum
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from onward.backends.cuda import probe
from onward.ir import Graph, full
from onward.ir.ort import ON_CPU, onnxruntime, open_session
from onward.ir.types import BFLOAT16
from onward.runtime import Variable, current_world, session
from tests.backends.cuda import kernel_faults

Fail = onnxruntime.capi.onnxruntime_pybind11_state.Fail
# The wheel for Linux on x86-64 has code for these, and no PTX.
ARCHITECTURES = {(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)}

Error = enum.IntEnum("Error", "cudaSuccess cudaErrorMemoryAllocation cudaErrorNotReady", start=0)


def _at(address, count, dtype=np.uint8):
    return np.frombuffer((ctypes.c_uint8 * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class Runtime:
    """The part of `cuda.bindings.runtime` that Onward calls."""

    cudaError_t = Error
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)
    cudaStreamCaptureStatus = SimpleNamespace(cudaStreamCaptureStatusNone=0)
    cudaEventDisableTiming, cudaStreamNonBlocking, cudaHostAllocDefault = 2, 1, 0

    def __init__(self):
        self.memory, self.copied_bytes, self.waits = {}, 0, 0
        self.capturing = False

    def cudaMalloc(self, size):
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        return Error.cudaSuccess, block.ctypes.data

    def cudaHostAlloc(self, size, flags):
        return self.cudaMalloc(size)

    def cudaFree(self, address):
        del self.memory[address]

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        if not self.capturing:
            ctypes.memmove(target, source, size)
        self.copied_bytes += size
        return (Error.cudaSuccess,)

    def cudaEventSynchronize(self, event):
        self.waits += 1
        return (Error.cudaSuccess,)

    def cudaStreamIsCapturing(self, stream):
        return Error.cudaSuccess, int(self.capturing)

    def cudaStreamEndCapture(self, stream):
        self.capturing = False
        return Error.cudaSuccess, 1

    def _create(self, flags):
        return Error.cudaSuccess, 1

    def _succeed(self, *arguments):
        return (Error.cudaSuccess,)

    cudaFreeHost = cudaFree
    cudaGraphDestroy = _succeed
    cudaEventCreateWithFlags = cudaStreamCreateWithFlags = _create
    cudaSetDevice = cudaEventRecord = cudaEventQuery = cudaEventDestroy = cudaStreamWaitEvent = _succeed


class Nccl:
    """The part of `nccl.bindings.nccl` that Onward calls, over MPI."""

    DataType = SimpleNamespace(Bfloat16=BFLOAT16, Float16=np.float16, Float32=np.float32, Float64=np.float64)
    RedOp = SimpleNamespace(Sum=0)
    NCCLError = OSError

    def UniqueId(self):
        return bytes(128)

    def get_unique_id(self):
        return bytes(range(128))

    def comm_init_rank(self, ranks, unique_id, rank):
        assert (ranks, unique_id) == (current_world().world_size, self.get_unique_id())

    def all_reduce(self, source, target, count, dtype, op, communicator, stream):
        _at(target, count, dtype)[:] = current_world().sum(_at(source, count, dtype).astype(np.float64))


class Driver:
    """The part of libcuda that the probe calls."""

    def __init__(self, count, capability, version):
        self._count, self._capability, self._version = count, capability, version

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, answer):
        answer._obj.value = self._count

    def cuDriverGetVersion(self, answer):
        answer._obj.value = self._version

    def cuDeviceGetAttribute(self, answer, attribute, device):
        answer._obj.value = self._capability[{75: 0, 76: 1}[attribute]]

    def launch(self):
        if self._version < 13000:
            raise Fail("CUDA driver version is insufficient for CUDA runtime version")
        if self._capability not in ARCHITECTURES:
            raise Fail("no kernel image is available for execution on the device")

    def open_trial(self, model, options, providers):
        def run(*arguments):
            self.launch()
            return open_session(model, options).run(*arguments)

        return SimpleNamespace(get_providers=lambda: [probe.PROVIDER], run=run)


class Session:
    """Like ORT's, it executes three times in each thread's first run of a CUDA graph."""

    on_cpu = ()
    executes = True

    def __init__(self, gpu, graph, threads, *, providers, entries, **options):
        self.gpu, self.graph = gpu, graph
        self.replays = providers[0][1]["enable_cuda_graph"] == "1"
        kernel_faults.check(graph)
        runnable = kernel_faults.as_cuda_computes(graph) if self.executes else _nothing(graph)
        self._real = session.session_for(runnable, threads, **options)
        self._thread, self._half_captured = threading.local(), False
        self._on_cpu = [SimpleNamespace(op_type=node.op) for node in graph.nodes if node.op in self.on_cpu]
        self.get_inputs = self._real.get_inputs
        self.pinned_buffers = 0

    def get_providers(self):
        return [probe.PROVIDER]

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name="CPUExecutionProvider", get_nodes=lambda: self._on_cpu)]

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cpu" if self._on_cpu else "Cuda") for _ in self.get_inputs()]

    def io_binding(self):
        real = self._real.io_binding()

        def on_host(bind):
            return lambda name, device, index, *place: bind(name, {"cuda": "cpu"}[device], 0, *place)

        return SimpleNamespace(
            real=real, bind_input=on_host(real.bind_input), bind_output=on_host(real.bind_output)
        )

    def run_with_iobinding(self, binding, options):
        assert not self.gpu.runtime.capturing, "the stream is still capturing, so nothing runs"
        assert not self._half_captured, "half a graph is replayed"
        self.gpu.driver.launch()
        if self.replays and not hasattr(self._thread, "has_captured"):
            self._capture(binding)
        self._real.run_with_iobinding(binding.real)
        if (
            options is not None
            and options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
        ):
            self.pinned_buffers += not self.replays
        else:
            assert not self.replays, "the graph uploads from pinned buffers that are now freed"
            self.pinned_buffers = 0

    def _capture(self, binding):
        self._thread.has_captured = True
        for _ in range(2):
            self._real.run_with_iobinding(binding.real)
        if refusal := kernel_faults.refusal_under_capture(self.graph):
            self.gpu.runtime.capturing = self._half_captured = True
            raise Fail(refusal)


def _nothing(graph):
    """The same interface, for steps that would take the CPU too long."""
    return kernel_faults.as_cuda_computes(
        Graph(graph.inputs, {n: full(y.type, 0) for n, y in graph.outputs.items()})
    )


@contextmanager
def stand_in_gpu(count=1, capability=(9, 0), driver_version=13000):
    runtime = Runtime()
    gpu = SimpleNamespace(runtime=runtime, driver=Driver(count, capability, driver_version), sessions=[])
    packages = {
        "cuda.bindings": SimpleNamespace(runtime=runtime),
        "nccl.bindings": SimpleNamespace(nccl=Nccl()),
    }

    def session_for(*arguments, **options):
        gpu.sessions.append(Session(gpu, *arguments, **options))
        return gpu.sessions[-1]

    host = {
        "_driver": lambda: gpu.driver,
        "_is_installed": {"onnxruntime-gpu", "cuda-bindings"}.__contains__,
        "_missing_libraries": list,
        "_trial_error": probe._trial_error.__wrapped__,
        "open_session": gpu.driver.open_trial,
    }

    with ExitStack() as stack:
        stack.callback(_forget, packages)
        sys.modules.update(packages)
        stack.enter_context(mock.patch.multiple(probe, **host))
        stack.enter_context(
            mock.patch.object(onnxruntime, "get_available_providers", lambda: [probe.PROVIDER, *ON_CPU])
        )
        stack.enter_context(mock.patch.object(Variable, "any_mirrored", False))
        stack.enter_context(mock.patch.object(onnxruntime, "create_and_register_allocator_v2"))
        stack.enter_context(mock.patch("onward.backends.cuda.sessions.session_for", session_for))
        yield gpu


def _forget(packages):
    """So that the next import is of the real thing, or of a new stand-in."""
    for name in ("gpu", "nccl", "program", "runs", "sessions", "staging"):
        sys.modules.pop(f"onward.backends.cuda.{name}", None)
        vars(sys.modules["onward.backends.cuda"]).pop(name, None)
    for name in packages:
        del sys.modules[name]
