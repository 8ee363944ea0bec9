"""The world over MPI. No call blocks inside MPI, so a wait can notice signals, stalls and ranks that left."""

import atexit
import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from onward.errors import OnwardError
from onward.ir import Array
from onward.ir.ops.collectives import SUM, Collective
from onward.runtime.cores import allowed_cores
from onward.runtime.distributed.mpi_transfers import MpiTransfer, TransferQueue, bytes_of
from onward.runtime.distributed.world import TIMEOUT_VARIABLE, Transfer, World, stall_timeout
from onward.runtime.variable import Variable

# A wait polls without pause for this long, as MPI moves data only while it is polled.
_SPIN_SECONDS = 0.05
_LONGEST_PAUSE = 0.01
# How long a rank that has failed waits to see whether all have.
_GRACE_SECONDS = 3
_CHUNK_BYTES = 1 << 30  # before version 4, MPI counts in 32 bits


class MpiWorld(World):
    def __init__(self) -> None:
        self._timeout = stall_timeout()
        # A communicator of our own keeps our messages apart from the script's.
        self.communicator = MPI.COMM_WORLD.Dup()
        self.global_rank, self.world_size = self.communicator.Get_rank(), self.communicator.Get_size()
        host = self.communicator.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.Get_rank(), host.Get_size()
        host.Free()
        self._left: dict[int, int] = {}  # the ranks that have ended, and how many collectives each began
        self._exit_notices = self.communicator.Dup()
        # A small all-reduce is waited for at once, so it must not queue behind the buckets.
        self._sums = TransferQueue(self, background=False)
        self._buckets = TransferQueue(self, background=True)
        self._previous_hook, sys.excepthook = sys.excepthook, self._abort_on_exception
        atexit.register(self._leave, os.getpid())
        self.cores = self._share_of_cores()

    def sum(self, array: Array) -> Array:
        total = np.array(array, order="C")
        self._complete(self.communicator.Iallreduce(MPI.IN_PLACE, total))
        return total

    def broadcast(self, array: Array) -> Array:
        result = np.array(array, order="C")
        for start in range(0, result.nbytes, _CHUNK_BYTES):
            self._complete(self.communicator.Ibcast(bytes_of(result)[start : start + _CHUNK_BYTES]))
        return result

    def gather(self, array: Array) -> Array | None:
        mine = np.array(array, order="C")
        result = np.empty((self.world_size, *mine.shape), mine.dtype) if self.global_rank == 0 else None
        self._complete(
            self.communicator.Igather(bytes_of(mine), None if result is None else bytes_of(result))
        )
        return result

    def share_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        mine, everyone = np.array(numbers, np.float64), np.empty((self.world_size, len(numbers)))
        self._complete(self.communicator.Iallgather(mine, everyone))
        rows: list[list[float]] = everyone.tolist()
        return rows

    def share(self, value: Any) -> list[Any]:
        mine = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = [int(length) for (length,) in self.share_numbers([len(mine)])]
        joined = np.empty(sum(lengths), np.uint8)
        self._complete(self.communicator.Iallgatherv(mine, (joined, lengths)))
        return [json.loads(part.tobytes()) for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def transfer(self, collective: Collective, buckets: Sequence[Variable]) -> Transfer:
        return MpiTransfer(self._sums if collective.op == SUM else self._buckets, collective, buckets)

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        try:
            outcome = {"result": action() if self.global_rank == 0 else None}
        except OnwardError as error:
            self.share({"error": str(error)})
            raise
        outcome = self.share(outcome)[0]
        if "error" in outcome:
            raise OnwardError(outcome["error"])
        return outcome["result"]

    def report_failure(self, message: str, code: int, show: Callable[[str], None]) -> None:
        mine = np.array(zlib.crc32(message.encode(errors="replace")), np.int64)
        everyone = np.empty(self.world_size, np.int64)
        request, deadline = self._exit_notices.Iallgather(mine, everyone), time.monotonic() + _GRACE_SECONDS
        while not request.Test():
            if time.monotonic() > deadline:
                show(f"{message} (on rank {self.global_rank})")
                self.abort(code)
            time.sleep(_LONGEST_PAUSE)
        if mine not in everyone[: self.global_rank]:
            show(message if (everyone == mine).all() else f"{message} (on rank {self.global_rank})")

    def abort(self, code: int) -> NoReturn:
        """Ends all ranks at once."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
        MPI.COMM_WORLD.Abort(code)
        os._exit(code)  # MPI_Abort may return before the launcher has acted

    def poll(self, done: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not done():
            waited = time.monotonic() - started
            if waited >= _SPIN_SECONDS:
                self._buckets.is_idle()  # where MPI allows no thread, the others may be waiting for this
                self._check_others(waited)
                time.sleep(min(waited / 1000, _LONGEST_PAUSE))
            elif hasattr(os, "sched_yield"):
                os.sched_yield()  # with more ranks than cores, the rank that is waited for may need this one

    def _complete(self, request: MPI.Request) -> None:
        self.collectives += 1
        self.poll(request.Test)

    def _share_of_cores(self) -> int:
        """The launcher may or may not have bound each rank to cores of its own."""
        host, cores = MPI.Get_processor_name(), allowed_cores()
        neighbours = [theirs for name, theirs in self.share([host, sorted(cores)]) if name == host]
        return max(len(cores) // sum(not cores.isdisjoint(theirs) for theirs in neighbours), 1)

    def _check_others(self, waited: float) -> None:
        self._read_exit_notices()
        for rank, collectives in self._left.items():
            if collectives < self.collectives:
                self._fail(f"Rank {rank} has ended, while rank {self.global_rank} is waiting for it.")
        if waited > self._timeout:
            self._fail(
                f"Rank {self.global_rank} has waited {self._timeout:g} s for another rank, which seems to "
                f"have stalled. If that much time is needed, set {TIMEOUT_VARIABLE} to more seconds."
            )

    def _fail(self, cause: str) -> None:
        # Not an exception: a script that caught it would go on with a collective half done.
        sys.stderr.write(f"error: {cause}\n")
        self.abort(1)

    def _read_exit_notices(self) -> None:
        status, collectives = MPI.Status(), np.zeros((), np.int64)
        while self._exit_notices.Iprobe(status=status):
            self._exit_notices.Recv(collectives, status.Get_source())
            self._left[status.Get_source()] = int(collectives)

    def _leave(self, pid: int) -> None:
        """Tells the other ranks that this one has ended, so that none waits for it. Then waits for them."""
        if os.getpid() != pid or MPI.Is_finalized():
            return
        collectives = np.array(self.collectives, np.int64)
        others = [rank for rank in range(self.world_size) if rank != self.global_rank]
        sent = [self._exit_notices.Isend(collectives, rank) for rank in others]
        while not MPI.Request.Testall(sent) or len(self._left) < len(others):
            self._read_exit_notices()
            time.sleep(_LONGEST_PAUSE)
        if not self._buckets.is_idle():  # MPI cannot be finalised with a transfer under way
            self.abort(1)

    def _abort_on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        sys.stderr.write(f"Rank {self.global_rank} of {self.world_size} failed:\n")
        self._previous_hook(kind, error, trace)
        self.abort(130 if isinstance(error, KeyboardInterrupt) else 1)
