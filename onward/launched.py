"""Whether a launcher has started this process as one of several ranks. Quick to import."""

import os

# Where MPICH, Open MPI, MVAPICH and srun state how many ranks they started. A batch script under Slurm
# has SLURM_NTASKS too, but is one process.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_PID = "ONWARD_RANK_PID"
# Set to 1, it keeps the tasks of a launcher apart.
INDEPENDENT_VARIABLE = "ONWARD_INDEPENDENT"


def launched_size() -> int:
    """How many ranks there are, this one included."""
    if os.environ.get(INDEPENDENT_VARIABLE, "") not in ("", "0"):
        return 1
    if os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid()):
        return 1
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdigit()), 1)


def claim_rank() -> None:
    """A rank's children, such as a loader's workers, inherit its variables but are no ranks."""
    os.environ[_RANK_PID] = str(os.getpid())
