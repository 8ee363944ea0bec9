"""A stand-in for a GPU, under which all of Onward's own CUDA code runs.

Its memory is a poisoned piece of the host's, and its streams work as late as CUDA allows (`runtime`).
Its sessions are the CPU provider's. Their kernel nodes go through the real launcher, into `libraries`.
It has the known faults of ONNX Runtime's CUDA provider: those of its kernels are in `kernel_faults`.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from onward.backends.cuda import probe
from onward.backends.cuda.launcher import convolutions, cubins, library
from onward.ir import Graph, full
from onward.ir.ort import ON_CPU, onnxruntime, open_session
from onward.runtime import Variable, session
from tests.backends.cuda import kernel_faults
from tests.backends.cuda.stand_in.libraries import Libraries
from tests.backends.cuda.stand_in.runtime import Nccl, Runtime

Fail = onnxruntime.capi.onnxruntime_pybind11_state.Fail
# The wheel for Linux on x86-64 has code for these, and no PTX.
ARCHITECTURES = {(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)}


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
        answer._obj.value = {75: self._capability[0], 76: self._capability[1], 16: 132}[attribute]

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
    """Like ORT's, it executes three times in each thread's first run of a CUDA graph.

    A first run is done at once, so that it can fail. Later ones that do not synchronise are only queued.
    """

    on_cpu = ()
    executes = True

    def __init__(self, gpu, graph, threads, *, providers, entries, **options):
        self.gpu, self.graph = gpu, graph
        self.replays = providers[0][1]["enable_cuda_graph"] == "1"
        self._stream, self._may_queue = int(providers[0][1]["user_compute_stream"]), False
        self._is_profiled = options["profiled"]
        self.shares_arena = entries.get("session.use_env_allocators") != "0"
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
        self.gpu.runtime.enqueue(self._stream, partial(self._execute, binding))
        if options is None or not self._may_queue:
            self.gpu.runtime.drain(self._stream)
        self._may_queue = not self._is_profiled
        if (
            options is not None
            and options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
        ):
            self.pinned_buffers += not self.replays
        else:
            assert not self.replays, "the graph uploads from pinned buffers that are now freed"
            self.pinned_buffers = 0

    def _execute(self, binding):
        try:
            self._real.run_with_iobinding(binding.real)
        finally:
            if self.gpu.libraries.errors:
                raise AssertionError("a kernel has failed") from self.gpu.libraries.errors.pop()

    def _capture(self, binding):
        self._thread.has_captured = True
        self.gpu.runtime.drain(self._stream)
        for _ in range(2):
            self._execute(binding)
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
    gpu.libraries, gpu.structs = Libraries(runtime), []
    packages = {
        "cuda.bindings": SimpleNamespace(runtime=runtime),
        "nccl.bindings": SimpleNamespace(nccl=Nccl(runtime)),
    }

    def session_for(*arguments, **options):
        gpu.sessions.append(Session(gpu, *arguments, **options))
        return gpu.sessions[-1]

    def kept_struct(fields, struct=library.struct):
        """Unlike a real run, a queued one reads its plans late, perhaps after its program has gone."""
        gpu.structs.append(struct(fields))
        return gpu.structs[-1]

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
        stack.enter_context(mock.patch.object(cubins, "compile_functions", gpu.libraries.compile_functions))
        stack.enter_context(mock.patch.object(library, "struct", kept_struct))
        stack.enter_context(launching_into(gpu.libraries.functions))
        stack.enter_context(mock.patch.object(Variable, "any_mirrored", False))
        stack.enter_context(mock.patch.object(onnxruntime, "create_and_register_allocator_v2"))
        stack.enter_context(mock.patch("onward.backends.cuda.sessions.session_for", session_for))
        yield gpu


@contextmanager
def launching_into(functions):
    """The launcher calls `functions`, and its nodes belong to the CPU provider."""
    try:
        with mock.patch.multiple(library, PROVIDER=ON_CPU[0], _nvidia_libraries=lambda: [functions]):
            yield
    finally:
        for cached in (library.load_library, convolutions._handle, convolutions._plan):
            cached.cache_clear()


def _forget(packages):
    """So that the next import is of the real thing, or of a new stand-in."""
    for name in (
        "gpu",
        "nccl",
        "program",
        "runs",
        "sessions",
        "staging",
        "launcher.linking",
        "launcher.stopwatch",
    ):
        package, _, module = f"onward.backends.cuda.{name}".rpartition(".")
        sys.modules.pop(f"{package}.{module}", None)
        vars(sys.modules[package]).pop(module, None)
    for name in packages:
        del sys.modules[name]
