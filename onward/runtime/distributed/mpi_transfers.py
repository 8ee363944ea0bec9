"""A step's collectives over MPI, which moves data only while somebody polls it."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from mpi4py import MPI

from onward.ir import Array, DType, Graph, TensorType, op, placeholder
from onward.ir.ops.collectives import SPARSE_SUM, Collective
from onward.ir.types import FLOAT32
from onward.runtime.program import Program, Segment
from onward.runtime.variable import Variable

if TYPE_CHECKING:
    from onward.runtime.distributed.mpi import MpiWorld

# At 10 Gbit/s, a socket's buffer fills in about this time.
_POLL_SECONDS = 0.001
_PAIR = np.dtype([("index", np.uint32), ("value", np.float32)])

# A transfer yields its MPI requests in order. It is resumed when the last one is complete.
_Steps = Iterator[MPI.Request]


class TransferQueue:
    """Works through transfers one at a time, so that all ranks make their MPI calls in one order."""

    def __init__(self, world: MpiWorld, *, background: bool) -> None:
        """With `background`, a thread polls them while the step computes. Otherwise `start` blocks."""
        self.world, self._background = world, background
        self.communicator = world.communicator.Dup()
        self._queue: deque[_Steps] = deque()
        self._request: MPI.Request | None = None
        self._started = self._finished = 0
        self._lock = threading.Lock()
        self._busy = threading.Event()
        if background and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            threading.Thread(target=self._poll_in_background, name="onward-transfers", daemon=True).start()

    def start(self, steps: _Steps) -> int:
        """Returns a ticket to wait with."""
        self.world.collectives += 1
        with self._lock:
            self._queue.append(steps)
            self._started += 1
        if not self._background:
            self.wait(self._started)
        elif not self.is_idle():
            self._busy.set()
        return self._started

    def wait(self, ticket: int) -> None:
        self.world.poll(lambda: self._advance() >= ticket)

    def is_idle(self) -> bool:
        """Also moves the transfers on."""
        return self._advance() == self._started

    def _advance(self) -> int:
        with self._lock:
            try:
                while self._queue and (self._request is None or self._request.Test()):
                    self._request = next(self._queue[0], None)
                    if self._request is None:
                        self._queue.popleft()
                        self._finished += 1
            except Exception:  # A broken generator would look like a finished one.
                sys.excepthook(*sys.exc_info())
                self.world.abort(1)
            if not self._queue:
                self._busy.clear()
            return self._finished

    def _poll_in_background(self) -> None:
        while self._busy.wait():
            time.sleep(_POLL_SECONDS)
            self._advance()


class MpiTransfer:
    """Works on the host's memory of its buckets."""

    def __init__(self, queue: TransferQueue, collective: Collective, buckets: Sequence[Variable]) -> None:
        self._queue, self._attrs, self._buckets = queue, collective.attrs, buckets
        self._steps: Callable[..., _Steps] = self._sum
        if collective.op == SPARSE_SUM:
            self._steps = self._sparse_sum
        elif buckets[0].type.dtype.itemsize < FLOAT32.itemsize:
            self._steps = self._sum_16_bit
        self._ticket = 0

    def start(self) -> None:
        self._buckets[0].pull()
        self._ticket = self._queue.start(self._steps(*(bucket.host for bucket in self._buckets)))

    def wait(self) -> None:
        self._queue.wait(self._ticket)
        for bucket in self._buckets:
            bucket.push()

    def _sum(self, bucket: Array) -> _Steps:
        self._queue.world.bytes_sent += bucket.nbytes
        yield self._queue.communicator.Iallreduce(MPI.IN_PLACE, bucket)

    def _sum_16_bit(self, bucket: Array) -> _Steps:
        """Reduce-scatter in float32, then all-gather: MPI has no bfloat16, and at best slow float16."""
        ranks, communicator = self._queue.world.world_size, self._queue.communicator
        self._queue.world.bytes_sent += bucket.nbytes
        adder = _adder(bucket.dtype, ranks, bucket.size // ranks)
        yield communicator.Ialltoall(bytes_of(bucket), bytes_of(adder.variables["parts"].host))
        adder.run({})
        yield communicator.Iallgather(bytes_of(adder.variables["sum"].host), bytes_of(bucket))

    def _sparse_sum(self, own: Array, total: Array) -> _Steps:
        chosen = self._choose(np.abs(own))
        pairs = np.empty(len(chosen), _PAIR)
        pairs["index"], pairs["value"] = chosen, own[chosen]
        own[chosen] = 0
        world, communicator = self._queue.world, self._queue.communicator
        world.bytes_sent += pairs.nbytes
        length, lengths = np.array(len(pairs), np.int64), np.empty(world.world_size, np.int64)
        yield communicator.Iallgather(length, lengths)
        everyone = np.empty(lengths.sum(), _PAIR)
        yield communicator.Iallgatherv(pairs.view(np.int64), (everyone.view(np.int64), lengths.tolist()))
        total.fill(0)
        np.add.at(total, everyone["index"].astype(np.intp), everyone["value"].copy())

    def _choose(self, magnitudes: Array) -> Array:
        """NaN counts as largest, so that every rank learns of it."""
        if "threshold" in self._attrs:
            return np.flatnonzero(~(magnitudes < self._attrs["threshold"]))
        count = self._attrs["largest"]
        least = np.partition(magnitudes, -count)[-count]  # several times faster than argpartition
        chosen = np.flatnonzero(~(magnitudes < least) if least else magnitudes != 0)
        ties = np.flatnonzero(magnitudes[chosen] == least)
        return np.delete(chosen, ties[len(ties) - max(len(chosen) - count, 0) :])


def bytes_of(array: Array) -> Array:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


@cache
def _adder(dtype: DType, ranks: int, length: int) -> Program:
    """ORT converts 16-bit floats many times faster than NumPy."""
    parts = placeholder(TensorType(dtype, (ranks, length)))
    total = op.Sum(*(parts.take(rank).astype(FLOAT32) for rank in range(ranks))).astype(dtype)
    return Program([Segment(Graph({"parts": parts}, {"sum": total}))], {}, threads=1)
