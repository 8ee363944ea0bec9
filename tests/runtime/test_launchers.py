"""Launchers other than the `mpich` wheel's own."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from onward.errors import OnwardError
from onward.launched import launched_size
from onward.runtime.cores import allowed_cores
from onward.runtime.distributed import launch, mpi_library
from tests.launching import PATIENCE, ROOT

needs_wheel = pytest.mark.skipif(not any(metadata.distributions(name="mpich")), reason="needs `mpich`")
REPORT = """
import os
from onward.runtime import current_world
world = current_world()
print(f"joined {world.world_size} on {world.cores} of {len(os.sched_getaffinity(0))}")
"""


def test_independent_tasks_stay_apart(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert launched_size() == 4
    monkeypatch.setenv("ONWARD_INDEPENDENT", "1")
    assert launched_size() == 1


def command_of_workers(monkeypatch, count):
    started = []
    monkeypatch.setattr(os, "execve", lambda _, *call: started.extend(call))
    monkeypatch.setattr(launch, "_survive_a_closed_pipe", lambda: None)
    launch.become_workers(count, [])
    return started


def test_workers_join_and_are_not_bound_unless_the_user_says_so(monkeypatch):
    monkeypatch.setenv("ONWARD_INDEPENDENT", "1")
    monkeypatch.setenv("PRTE_MCA_hwloc_default_binding_policy", "numa")
    _, variables = command_of_workers(monkeypatch, 2)
    assert variables["ONWARD_INDEPENDENT"] == "0"
    assert variables["OMPI_MCA_hwloc_base_binding_policy"] == "none"
    assert variables["PRTE_MCA_hwloc_default_binding_policy"] == "numa"


@needs_wheel
@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK"])
def test_under_pmix_the_sites_library_is_taken_or_asked_for(monkeypatch, variable):
    monkeypatch.setattr(os, "environ", {variable: "2"})
    monkeypatch.setattr(mpi_library, "_open_mpi_libraries", lambda: ["missing.so"])
    with pytest.raises(OnwardError, match=r"`mpich` wheel cannot join .* set MPI4PY_LIBMPI"):
        mpi_library.choose_mpi_library()
    monkeypatch.setattr(mpi_library, "_open_mpi_libraries", lambda: ["missing.so", "libm.so.6"])
    mpi_library.choose_mpi_library()
    assert os.environ["MPI4PY_LIBMPI"] == "libm.so.6"


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI on the PATH")
@pytest.mark.parametrize("count", [2, 3])
def test_workers_on_open_mpi_join_and_see_all_cores(monkeypatch, count):
    mpiexec = Path(shutil.which("ompi_info")).with_name("mpiexec")
    monkeypatch.setattr(launch, "find_mpiexec", lambda: str(mpiexec))
    command, variables = command_of_workers(monkeypatch, count)
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = [*command[: command.index(sys.executable) + 1], "-c", REPORT]
    output = subprocess.check_output(command, cwd=ROOT, env=variables, text=True, timeout=PATIENCE)
    share = max(len(allowed_cores()) // count, 1)
    assert output.count(f"joined {count} on {share} of {len(os.sched_getaffinity(0))}") == count
