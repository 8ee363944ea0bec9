"""One GPU: its memory, and the stream on which everything runs in order."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from onward.errors import OnwardError, OutOfMemoryError
from onward.ir import Array
from onward.runtime.variable import Variable

_SUCCESS = cudart.cudaError_t.cudaSuccess
# After one of these, every later call of the process fails too.
_CRASHES = ("IllegalAddress", "IllegalInstruction", "MisalignedAddress", "LaunchFailure")


def _checked(result: tuple[Any, ...]) -> Any:
    """Every call returns an error code, and then what it made."""
    error, *made = result
    if error == cudart.cudaError_t.cudaErrorMemoryAllocation:
        raise OutOfMemoryError(
            "The GPU is out of memory. Use a smaller batch, with --accumulate, or --recompute."
        )
    if error.name.endswith(_CRASHES):
        raise OnwardError(
            f"A kernel has crashed on the GPU with {error.name}, and CUDA cannot go on in this process. "
            "Run again with --target portable, or else with --device cpu."
        )
    if error != _SUCCESS:
        raise OnwardError(f"CUDA failed with {error.name}. Check the driver with `nvidia-smi`.")
    return made[0] if made else None


def _owned(owner: object, handle: Any, free: Callable[[Any], object]) -> Any:
    weakref.finalize(owner, free, handle).atexit = False
    return handle


class Event:
    """Marks the point that a stream's queue has reached."""

    def __init__(self, stream: "Stream", *, timed: bool = False) -> None:
        flags = cudart.cudaEventDefault if timed else cudart.cudaEventDisableTiming
        handle = _checked(cudart.cudaEventCreateWithFlags(flags))
        self.handle = _owned(self, handle, cudart.cudaEventDestroy)
        _checked(cudart.cudaEventRecord(handle, stream.handle))

    def has_passed(self) -> bool:
        result = cudart.cudaEventQuery(self.handle)
        if result[0] == cudart.cudaError_t.cudaErrorNotReady:
            return False
        _checked(result)
        return True

    def microseconds_since(self, earlier: "Event") -> float:
        """Both must be timed, and have passed."""
        return 1e3 * float(_checked(cudart.cudaEventElapsedTime(earlier.handle, self.handle)))


class Stream:
    def __init__(self) -> None:
        self.handle = _checked(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))

    def after(self, event: Event) -> None:
        """What is queued from now on waits for `event`. The host does not."""
        _checked(cudart.cudaStreamWaitEvent(self.handle, event.handle, 0))

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any addresses. A source in ordinary host memory has been read when this returns."""
        if size:
            kind = cudart.cudaMemcpyKind.cudaMemcpyDefault
            _checked(cudart.cudaMemcpyAsync(target, source, size, kind, self.handle))

    def abandon_capture(self) -> None:
        """A stream that is left capturing runs nothing. The error of the failed capture is ignored."""
        status = _checked(cudart.cudaStreamIsCapturing(self.handle))
        if status != cudart.cudaStreamCaptureStatus.cudaStreamCaptureStatusNone:
            error, graph = cudart.cudaStreamEndCapture(self.handle)
            if error == _SUCCESS:
                cudart.cudaGraphDestroy(graph)


class DeviceMemory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address: int = _owned(self, _checked(cudart.cudaMalloc(max(size, 1))), cudart.cudaFree)


class PinnedMemory:
    """Host memory that the GPU copies to and from asynchronously."""

    def __init__(self, size: int) -> None:
        address = _checked(cudart.cudaHostAlloc(max(size, 1), cudart.cudaHostAllocDefault))
        self.address: int = _owned(self, address, cudart.cudaFreeHost)
        self.bytes: Array = np.asarray((ctypes.c_uint8 * max(size, 1)).from_address(address))


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.activate()
        self.stream = Stream()
        # Across ranks, a wait for the GPU is a wait for the others, and must be able to give up.
        self.poll: Callable[[Callable[[], bool]], None] | None = None

    def activate(self) -> None:
        """Makes this the GPU of the calling thread."""
        _checked(cudart.cudaSetDevice(self.index))

    def wait(self, event: Event) -> None:
        if self.poll is None:
            _checked(cudart.cudaEventSynchronize(event.handle))
        else:
            self.poll(event.has_passed)

    def finish(self) -> None:
        self.activate()
        self.wait(Event(self.stream))

    def mirror(self, variable: Variable) -> "GpuMirror":
        """The variable's memory here, made on first use."""
        mirror = variable.mirror
        if isinstance(mirror, GpuMirror):
            if mirror.gpu is not self:
                raise OnwardError(
                    f"This model's weights are on cuda:{mirror.gpu.index}. To train on cuda:{self.index}, "
                    "load its `state_dict()` into a new model."
                )
            return mirror
        variable.mirror = mirror = GpuMirror(self, variable.host.nbytes)
        Variable.any_mirrored = True
        variable.push()
        return mirror


class GpuMirror:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu, self._memory = gpu, DeviceMemory(size)
        self.address, self.ahead = self._memory.address, False

    def upload(self, host: Array) -> None:
        self.gpu.activate()
        self.gpu.stream.copy(self.address, host.ctypes.data, host.nbytes)
        self.ahead = False

    def download(self, host: Array) -> None:
        self.gpu.finish()  # first, since the copy would block without a timeout
        self.gpu.stream.copy(host.ctypes.data, self.address, host.nbytes)
        self.gpu.finish()
        self.ahead = False


@cache
def gpu_at(index: int) -> Gpu:
    return Gpu(index)
