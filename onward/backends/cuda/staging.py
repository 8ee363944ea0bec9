"""Asynchronous copies of batches to the GPU and of results back, through pinned memory."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from onward.backends.cuda.gpu import DeviceMemory, Event, Gpu, PinnedMemory, Stream
from onward.ir import Array, TensorType
from onward.runtime.scratch import padded_bytes
from onward.runtime.variable import Variable

# One batch is in use while the next arrives.
_SLOTS = 2


class _Slot:
    def __init__(self, size: int) -> None:
        self.size, self.host, self.device = size, PinnedMemory(size), DeviceMemory(size)
        self.emptied: Event | None = None


class Staging:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._uploads = gpu, Stream()
        self._slots = deque(_Slot(0) for _ in range(_SLOTS))
        self._readings: deque[tuple[PinnedMemory, Callable[[], Array]]] = deque()

    def send(self, feeds: Sequence[tuple[Variable, Array]]) -> None:
        """The upload overlaps the previous step. Only a copy within the GPU waits for that step's end."""
        offsets = np.cumsum([0, *(padded_bytes(variable.type) for variable, _ in feeds)]).tolist()
        slot, stream = self._next_slot(offsets[-1]), self._gpu.stream
        for (variable, array), offset in zip(feeds, offsets, strict=False):
            _view(slot.host, offset, variable.type)[...] = array
        self._uploads.copy(slot.device.address, slot.host.address, offsets[-1])
        stream.after(Event(self._uploads))
        for (variable, _), offset in zip(feeds, offsets, strict=False):
            stream.copy(
                self._gpu.mirror(variable).address, slot.device.address + offset, variable.host.nbytes
            )
        slot.emptied = Event(stream)

    def fetch(self, variable: Variable) -> Callable[[], Array]:
        """Starts to read a variable as it is at this point of the stream. The function waits for that."""
        memory, size = self._free_reading_memory(), variable.host.nbytes
        if memory is None or memory.bytes.size < size:
            memory = PinnedMemory(size)
        self._gpu.stream.copy(memory.address, self._gpu.mirror(variable).address, size)
        arrived, view = Event(self._gpu.stream), _view(memory, 0, variable.type)

        @cache
        def read() -> Array:
            self._gpu.wait(arrived)
            return view.copy()

        self._readings.append((memory, read))
        return read

    def _next_slot(self, size: int) -> _Slot:
        slot = self._slots.popleft()
        if slot.emptied is not None:
            self._gpu.wait(slot.emptied)
        self._slots.append(slot if slot.size >= size else _Slot(size))
        return self._slots[-1]

    def _free_reading_memory(self) -> PinnedMemory | None:
        if len(self._readings) < _SLOTS:
            return None
        memory, read = self._readings.popleft()
        read()
        return memory


def _view(memory: PinnedMemory, offset: int, type_: TensorType) -> Array:
    return np.ndarray(type_.shape, type_.dtype, memory.bytes, offset)


@cache
def staging_of(gpu: Gpu) -> Staging:
    return Staging(gpu)
