"""Starts the ranks of `--workers`."""

import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec

from onward.errors import OnwardError
from onward.launched import INDEPENDENT_VARIABLE, launched_size
from onward.runtime.distributed.world import NEEDS_MPI

# Keeps a launcher whose ranks cannot be recognised from starting them again and again.
_MARK = "ONWARD_WORKER"
# For Open MPI 4 and 5, which would bind each rank to one core, and refuse more ranks than cores.
_OPEN_MPI_DEFAULTS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def become_workers(count: int, arguments: Sequence[str]) -> None:
    """Replaces this process with an mpiexec that runs `onward` with `arguments`. It returns in a rank.

    No parent process is left that would have to forward signals, or that could die before the ranks.
    """
    if count < 1:
        raise OnwardError(f"--workers must be at least 1, not {count}.")
    if launched_size() == count:
        return
    if launched_size() > 1:
        raise OnwardError(
            f"--workers asks for {count} ranks, but a launcher has started {launched_size()}. Leave it out."
        )
    if os.environ.get(_MARK):
        raise OnwardError(f"{find_mpiexec()} has started this process, but not as a rank. {NEEDS_MPI}")
    command = [find_mpiexec(), "-n", str(count), sys.executable, "-m", "onward", *arguments]
    sys.stdout.flush()
    _survive_a_closed_pipe()
    os.execve(
        command[0], command, _OPEN_MPI_DEFAULTS | dict(os.environ) | {_MARK: "1", INDEPENDENT_VARIABLE: "0"}
    )


def _survive_a_closed_pipe() -> None:
    """mpiexec kills the ranks when its pipe closes, as under `| head`. So a relay drains the pipe."""
    if os.name != "posix" or not stat.S_ISFIFO(os.fstat(1).st_mode):
        return
    streams = [number for number in (1, 2) if os.path.sameopenfile(number, 1)]
    source, sink = os.pipe()
    relay = "exec 3<&0; (cat || cat >/dev/null) <&3 2>/dev/null &"
    subprocess.run(["/bin/sh", "-c", relay], stdin=source, start_new_session=True)
    for number in streams:
        os.dup2(sink, number)


def find_mpiexec() -> str:
    """As mpi4py does for the library, this prefers the environment's own MPI to the site's."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None or find_spec("mpi4py") is None:
        raise OnwardError(
            f"--workers needs {'mpi4py' if found else 'mpiexec'}, which is missing. {NEEDS_MPI}"
        )
    return found
