"""A program on a GPU. A run only queues work; the host waits when it reads a result."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakSet, proxy

from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.gpu import Gpu, gpu_at
from onward.backends.cuda.launcher.library import as_failed_launch
from onward.backends.cuda.launcher.linking import Linker
from onward.backends.cuda.launcher.stopwatch import Stopwatch
from onward.backends.cuda.runs import PlainRun, Replay
from onward.backends.cuda.sessions import open_on_gpu
from onward.backends.cuda.staging import staging_of
from onward.backends.cuda.workarounds import avoid_kernel_faults
from onward.errors import OnwardError, OnwardWarning
from onward.ir import Array, Graph
from onward.ir.graph import NEXT
from onward.ir.ops.collectives import SPARSE_SUM, Collective
from onward.runtime import profiling
from onward.runtime.device import Device
from onward.runtime.distributed.world import Transfer
from onward.runtime.memory import as_out_of_memory, explaining_out_of_memory
from onward.runtime.program import RUN_ERRORS, Call, Program, Segment, Stage, failure_reason
from onward.runtime.variable import Variable

# A program that is captured as a CUDA graph never frees its temporaries, so only a few shapes get one.
_MAX_REPLAYED = 4
_replayed: WeakSet["GpuProgram"] = WeakSet()


class GpuProgram(Program):
    def __init__(
        self, stages: Sequence[Stage], state: Mapping[str, Variable], threads: int, device: Device
    ) -> None:
        self._gpu = gpu_at(device.index)
        self._staging = staging_of(self._gpu)
        self._linker = Linker(self._gpu, (stage.graph for stage in stages if isinstance(stage, Segment)))
        self._may_replay = len(_replayed) < _MAX_REPLAYED and profiling.active.get() is None
        with explaining_out_of_memory():
            super().__init__(stages, state, threads, device)

    def run(self, feeds: Mapping[str, Array]) -> None:
        self._gpu.activate()
        if batch := [
            (self.variables[name], array) for name, array in feeds.items() if name in self.variables
        ]:
            self._staging.send(batch)
        try:
            with self._turn:
                for call in self._calls:
                    call()
        except RUN_ERRORS as error:
            self._gpu.finish()  # if an earlier kernel has crashed, the node that noticed is not to blame
            failure = OnwardError(f"The step failed on {self._device}: {failure_reason(error)}")
            raise as_failed_launch(error) or as_out_of_memory(error) or failure from None
        for variable in self._written:
            assert variable.mirror is not None
            variable.mirror.ahead = True

    def result(self, name: str) -> Callable[[], Array]:
        return self._staging.fetch(self.variables[name])

    def _address(self, variable: Variable) -> int:
        return self._gpu.mirror(variable).address

    def _transfer(self, collective: Collective, buckets: Sequence[Variable]) -> Transfer:
        if collective.op == SPARSE_SUM:  # NCCL has no message whose length is known only when it is sent
            return _ThroughHost(self._gpu, buckets, super()._transfer(collective, buckets))
        from onward.backends.cuda.nccl import NcclTransfer

        return NcclTransfer(self._gpu, buckets[0])

    def _call(self, graph: Graph, *, spin: bool) -> Call:
        graph = self._linker.link(avoid_kernel_faults(graph))
        # ORT would expect an input that nothing reads on the CPU.
        graph = Graph({name: x for name, x in graph.inputs.items() if graph.uses(x)}, graph.outputs)
        if profiler := profiling.active.get():
            return self._timed(graph, Stopwatch(self._gpu, self._linker, profiler))
        return self._open(graph, replay=self._may_replay)

    def _timed(self, graph: Graph, stopwatch: Stopwatch) -> Call:
        try:
            run = self._open(stopwatch.marked(graph), replay=False)
        except BackendUnavailable as reason:
            message = f"The profile shows how long ops take to launch, and not to run: {reason}."
            warnings.warn(message, OnwardWarning, stacklevel=2)
            return self._open(graph, replay=False, profiled=True)

        def run_and_read() -> None:
            run()
            stopwatch.read()

        return run_and_read

    def _open(self, graph: Graph, *, replay: bool, profiled: bool = False) -> Call:
        opened = open_on_gpu(graph, self._gpu, self._threads, replay=replay, profiled=profiled)
        binding = self._bind(opened.session, graph)
        if not opened.replays:
            on_cpu = {name: self._location(name, graph.inputs[name]) for name in opened.inputs_on_cpu}
            return PlainRun(self._gpu, opened.session, binding, on_cpu)
        _replayed.add(self)
        state = [self.variables[name] for name in graph.inputs if NEXT + name in graph.outputs]
        # A cycle would keep a dropped program's GPU memory until the next garbage collection.
        reopen = partial(GpuProgram._open, proxy(self), graph, replay=False)
        return Replay(self._gpu, opened.session, binding, state, reopen)


class _ThroughHost:
    def __init__(self, gpu: Gpu, buckets: Sequence[Variable], transfer: Transfer) -> None:
        self._sent, self._transfer = gpu.mirror(buckets[0]), transfer

    def start(self) -> None:
        self._sent.ahead = True
        self._transfer.start()

    def wait(self) -> None:
        self._transfer.wait()
