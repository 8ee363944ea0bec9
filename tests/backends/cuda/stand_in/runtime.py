"""Memory, streams and NCCL for the stand-in.

Work is done at the worst time that CUDA allows: only when the host waits for it, or for what follows it.
The exception is an all-reduce, which reads at once. So a missing wait gives wrong numbers.
"""

import ctypes
import enum
import itertools
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

from onward.ir.types import BFLOAT16
from onward.runtime import current_world

_ERRORS = {"MemoryAllocation": 2, "NotReady": 600, "IllegalAddress": 700}
Error = enum.IntEnum("Error", {"cudaSuccess": 0} | {f"cudaError{name}": n for name, n in _ERRORS.items()})
_DONE = (Error.cudaSuccess,)


def at(address, count, dtype=np.uint8):
    return np.frombuffer((ctypes.c_uint8 * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


@dataclass
class _Event:
    timed: bool
    stream: int = 0
    passed: bool = False
    milliseconds: float = 0


class Runtime:
    """The part of `cuda.bindings.runtime` that Onward calls."""

    cudaError_t = Error
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)
    cudaStreamCaptureStatus = SimpleNamespace(cudaStreamCaptureStatusNone=0)
    cudaEventDefault, cudaEventDisableTiming, cudaStreamNonBlocking, cudaHostAllocDefault = 0, 2, 1, 0

    def __init__(self):
        self.memory, self.copied_bytes, self.waits = {}, 0, 0
        self.capturing = False
        self.milliseconds = 0  # the GPU's clock, which the stand-ins of kernels advance
        self._queues, self._events = defaultdict(deque), {}
        self._handles, self._lock = itertools.count(1), threading.RLock()

    def enqueue(self, stream, work):
        self._queues[stream].append(work)

    def drain(self, stream, until=lambda: False):
        with self._lock:
            while self._queues[stream] and not until():
                self._queues[stream].popleft()()

    def stamp(self, event):
        """As a kernel's library records an event, which happens while its stream is drained."""
        self._events[event].milliseconds = self.milliseconds

    def cudaMalloc(self, size):
        block = np.full(size + 256, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = block
        return Error.cudaSuccess, address

    def cudaHostAlloc(self, size, flags):
        return self.cudaMalloc(size)

    def cudaFree(self, address):
        """It waits for the device. Here the block stays until each stream has come this far."""
        block = self.memory.pop(address)
        for stream in list(self._queues):
            self.enqueue(stream, partial(id, block))

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        self.copied_bytes += size
        if not self.capturing:
            origin = source if self._is_allocated(source) else ctypes.string_at(source, size)
            self.enqueue(stream, partial(ctypes.memmove, target, origin, size))
            if not self._is_allocated(target):
                self.drain(stream)
        return _DONE

    def cudaStreamCreateWithFlags(self, flags):
        return Error.cudaSuccess, next(self._handles)

    def cudaEventCreateWithFlags(self, flags):
        self._events[handle := next(self._handles)] = _Event(timed=flags != self.cudaEventDisableTiming)
        return Error.cudaSuccess, handle

    def cudaEventRecord(self, event, stream):
        self._events[event].stream = stream
        self.enqueue(stream, partial(setattr, self._events[event], "passed", True))
        return _DONE

    def cudaStreamWaitEvent(self, stream, event, flags):
        self.enqueue(stream, partial(self._reach, self._events[event]))
        return _DONE

    def cudaEventSynchronize(self, event):
        self.waits += 1
        self._reach(self._events[event])
        return _DONE

    def cudaEventQuery(self, event):
        had_passed = self._events[event].passed
        self._reach(self._events[event])
        return _DONE if had_passed else (Error.cudaErrorNotReady,)

    def cudaEventElapsedTime(self, start, end):
        start, end = self._events[start], self._events[end]
        assert start.timed and end.timed and start.passed and end.passed
        return Error.cudaSuccess, end.milliseconds - start.milliseconds

    def cudaEventDestroy(self, event):
        del self._events[event]

    def cudaStreamIsCapturing(self, stream):
        return Error.cudaSuccess, int(self.capturing)

    def cudaStreamEndCapture(self, stream):
        self.capturing = False
        return Error.cudaSuccess, 1

    def _succeed(self, *arguments):
        return _DONE

    cudaFreeHost = cudaFree
    cudaGraphDestroy = cudaSetDevice = _succeed

    def _reach(self, event):
        self.drain(event.stream, until=lambda: event.passed)

    def _is_allocated(self, address):
        """Other memory is pageable: a copy has read it, or written it, when the call returns."""
        blocks = self.memory
        return address in blocks or any(
            0 <= address - start < len(b) - 256 for start, b in list(blocks.items())
        )


class Nccl:
    """The part of `nccl.bindings.nccl` that Onward calls, over MPI."""

    DataType = SimpleNamespace(Bfloat16=BFLOAT16, Float16=np.float16, Float32=np.float32, Float64=np.float64)
    RedOp = SimpleNamespace(Sum=0)
    NCCLError = OSError

    def __init__(self, runtime):
        self._runtime = runtime

    def UniqueId(self):
        return bytes(128)

    def get_unique_id(self):
        return bytes(range(128))

    def comm_init_rank(self, ranks, unique_id, rank):
        assert (ranks, unique_id) == (current_world().world_size, self.get_unique_id())

    def all_reduce(self, source, target, count, dtype, op, communicator, stream):
        self._runtime.drain(stream)
        total = self.sum_over_ranks(at(source, count, dtype).astype(np.float64))
        self._runtime.enqueue(stream, partial(at(target, count, dtype).__setitem__, ..., total))

    def sum_over_ranks(self, numbers):
        return current_world().sum(numbers)
