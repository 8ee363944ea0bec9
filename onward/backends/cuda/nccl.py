"""All-reduces a step's buckets across GPUs, in place and on a stream of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from onward.backends.cuda.gpu import Event, Gpu, Stream
from onward.backends.cuda.probe import INSTALL
from onward.errors import OnwardError
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from onward.runtime.distributed.world import current_world
from onward.runtime.variable import Variable

try:
    from nccl.bindings import nccl
except ImportError:
    raise OnwardError(f"Training on several GPUs needs NCCL and nccl4py. {INSTALL}") from None

_TYPES = {
    BFLOAT16: nccl.DataType.Bfloat16,
    FLOAT16: nccl.DataType.Float16,
    FLOAT32: nccl.DataType.Float32,
    FLOAT64: nccl.DataType.Float64,
}


class Communicator:
    """One for all collectives of a GPU: NCCL can deadlock when two are at work at once."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.world = gpu, current_world()
        gpu.activate()
        self.stream = Stream()
        with _explained():
            mine = bytes(nccl.UniqueId() if self.world.global_rank else nccl.get_unique_id())
            unique_id = bytearray(self.world.broadcast(np.frombuffer(mine, np.uint8)).tobytes())
            self.handle = nccl.comm_init_rank(self.world.world_size, unique_id, self.world.global_rank)
        gpu.poll = self.world.poll


class NcclTransfer:
    """The host never waits here. Events order the two streams."""

    def __init__(self, gpu: Gpu, bucket: Variable) -> None:
        self._communicator, self._bucket = _communicator_of(gpu), bucket
        self._address = gpu.mirror(bucket).address
        self._done: Event | None = None

    def start(self) -> None:
        group, bucket, address = self._communicator, self._bucket.host, self._address
        group.stream.after(Event(group.gpu.stream))
        with _explained():
            kind, stream = _TYPES[bucket.dtype], int(group.stream.handle)
            nccl.all_reduce(address, address, bucket.size, kind, nccl.RedOp.Sum, group.handle, stream)
        self._done = Event(group.stream)
        group.world.collectives += 1
        group.world.bytes_sent += bucket.nbytes

    def wait(self) -> None:
        assert self._done is not None
        self._communicator.gpu.stream.after(self._done)


@cache
def _communicator_of(gpu: Gpu) -> Communicator:
    return Communicator(gpu)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (nccl.NCCLError, RuntimeError) as error:
        raise OnwardError(
            f"NCCL failed: {error}. Each rank needs a GPU of its own; NCCL_DEBUG=INFO shows more."
        ) from None
