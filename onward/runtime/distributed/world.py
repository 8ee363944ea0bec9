"""The processes that train together. A process on its own never imports mpi4py."""

import faulthandler
import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

from onward.errors import OnwardError
from onward.ir import Array
from onward.ir.ops.collectives import Collective
from onward.launched import INDEPENDENT_VARIABLE, claim_rank, launched_size
from onward.runtime.distributed.mpi_library import choose_mpi_library
from onward.runtime.variable import Variable

TIMEOUT_VARIABLE = "ONWARD_TIMEOUT"
NEEDS_MPI = "Install MPI support with `pip install 'onward[mpi]'`."
_TO_STAY_APART = f"If the tasks are meant to be independent, set {INDEPENDENT_VARIABLE}=1."


class Transfer(Protocol):
    """A collective of a step, on buckets at fixed addresses."""

    def start(self) -> None: ...
    def wait(self) -> None: ...


class World:
    """One process. With more, every rank must make the same calls in the same order."""

    global_rank = 0
    world_size = 1
    local_rank = 0  # among the ranks of this host
    local_size = 1
    cores: int | None = None  # this rank's share of the host, if it must share
    collectives = 0  # how many this rank has started
    bytes_sent = 0  # what this rank's steps have handed to their collectives

    def sum(self, array: Array) -> Array:
        """The sum of all ranks' arrays, as a new array."""
        return array.copy()

    def broadcast(self, array: Array) -> Array:
        """Rank 0's array. The other ranks pass one of the same type."""
        return array

    def gather(self, array: Array) -> Array | None:
        """On rank 0, all ranks' arrays along a new first axis."""
        return array[None]

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, which must be JSON."""
        return [value]

    def share_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Like `share`, and quick enough for every step. All ranks pass equally many."""
        return [list(numbers)]

    def poll(self, done: Callable[[], bool]) -> None:
        """Waits for something that needs the other ranks. If one has ended or stalls, it ends them all."""
        while not done():
            pass

    def transfer(self, collective: Collective, buckets: Sequence[Variable]) -> Transfer:
        raise AssertionError("a step of one process has no collectives")

    def report_failure(self, message: str, code: int, show: Callable[[str], None]) -> None:
        """Shows a message once if all ranks fail with it. If the others go on, it ends them with `code`."""
        show(message)

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0 alone. All ranks get its result, which must be JSON, or its OnwardError."""
        return action()


@cache
def current_world() -> World:
    launched = launched_size()
    if launched == 1:
        return World()
    claim_rank()
    choose_mpi_library()
    try:
        _wait_for_all_ranks_to_start(stall_timeout())
    except (ImportError, RuntimeError) as error:
        raise OnwardError(
            f"This is one of {launched} ranks, but mpi4py cannot be loaded, so each would train alone: "
            f"{str(error).splitlines()[0]}. {NEEDS_MPI} {_TO_STAY_APART}"
        ) from None
    from onward.runtime.distributed.mpi import MpiWorld

    world = MpiWorld()
    if world.world_size != launched:
        raise OnwardError(
            f"The launcher started {launched} ranks, but MPI connects {world.world_size}. Use the mpiexec of "
            "the MPI that mpi4py loads, or `srun --mpi=pmi2`. To use a site's own MPI, uninstall `mpich`. "
            + _TO_STAY_APART
        )
    return world


def join_early() -> None:
    """Once a rank has joined, its failure ends the others. Before, they would wait for it."""
    with suppress(OnwardError):  # raised again where the world is needed
        current_world()


def stall_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "600")
    with suppress(ValueError):
        if float(text) > 0:
            return min(float(text), 1e9)
    raise OnwardError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}.")


def _wait_for_all_ranks_to_start(timeout: float) -> None:
    """MPI_Init holds the GIL, so only faulthandler can end the wait. Its traceback shows this function."""
    faulthandler.dump_traceback_later(timeout, file=2, exit=True)
    try:
        importlib.import_module("mpi4py.MPI")
    finally:
        faulthandler.cancel_dump_traceback_later()
