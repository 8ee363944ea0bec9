"""The two ways in which a bound session runs on a GPU: kernel by kernel, or as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from onward.backends.cuda.gpu import DeviceMemory, Gpu
from onward.backends.cuda.sessions import warn_of_failed_capture
from onward.errors import OnwardError
from onward.ir.ort import onnxruntime
from onward.runtime.program import RUN_ERRORS, Call, failure_reason
from onward.runtime.variable import Variable

# ORT frees the pinned buffers that its kernels upload from only at the end of a run that synchronises.
_SYNCHRONISE_EVERY = 64

_NO_WAIT = onnxruntime.RunOptions()
_NO_WAIT.add_run_config_entry("disable_synchronize_execution_providers", "1")


class PlainRun:
    def __init__(
        self,
        gpu: Gpu,
        session: onnxruntime.InferenceSession,
        binding: onnxruntime.IOBinding,
        inputs_on_cpu: Mapping[str, tuple[object, ...]],
    ) -> None:
        self._gpu, self._session, self._binding, self._inputs_on_cpu = gpu, session, binding, inputs_on_cpu
        self._runs = 0

    def __call__(self) -> None:
        self._runs += 1
        synchronises = self._runs % _SYNCHRONISE_EVERY == 0
        if synchronises or self._inputs_on_cpu:
            self._gpu.finish()  # first, since ORT would wait for the other ranks without a timeout
        # ORT copies an input for a CPU node when it is bound, not when the session runs.
        for name, location in self._inputs_on_cpu.items():
            self._binding.bind_input(name, *location)
        self._session.run_with_iobinding(self._binding, None if synchronises else _NO_WAIT)


class Replay:
    """ORT's first run executes a graph several times while it captures it. State is restored after it.

    No run synchronises, since the captured graph may read pinned buffers that ORT would then free.
    """

    def __init__(
        self,
        gpu: Gpu,
        session: onnxruntime.InferenceSession,
        binding: onnxruntime.IOBinding,
        state: Sequence[Variable],
        open_plain: Callable[[], Call],
    ) -> None:
        self._gpu, self._state, self._open_plain = gpu, state, open_plain
        self._replay: Call | None = partial(session.run_with_iobinding, binding, _NO_WAIT)
        self._plain: Call | None = None
        self._thread = threading.local()  # ORT captures anew for each thread

    def __call__(self) -> None:
        refusal = None
        if self._replay and not hasattr(self._thread, "has_captured"):
            try:
                self._run_and_restore(self._replay)
                self._thread.has_captured = True
            except (*RUN_ERRORS, OnwardError) as error:
                self._replay = None  # the session may hold half a graph, which it would replay
                refusal = failure_reason(error)
        if self._replay:
            self._replay()
        else:
            self._plain = self._plain or self._open_plain()
            self._plain()
        if refusal is not None:  # only now, since a step that cannot run at all has failed again
            warn_of_failed_capture(refusal)

    def _run_and_restore(self, run: Call) -> None:
        stream = self._gpu.stream
        places = [(self._gpu.mirror(variable).address, variable.host.nbytes) for variable in self._state]
        copies = [DeviceMemory(size) for _, size in places]
        for (address, size), copy in zip(places, copies, strict=True):
            stream.copy(copy.address, address, size)
        self._gpu.finish()
        with _without_garbage_collection():
            try:
                run()
            finally:
                stream.abandon_capture()
                for (address, size), copy in zip(places, copies, strict=True):
                    stream.copy(address, copy.address, size)
                self._gpu.finish()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """While ORT captures, CUDA lets no thread free GPU memory, as a collection in a data loader might."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
