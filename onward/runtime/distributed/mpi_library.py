"""Picks an MPI library that can talk to the launcher. With another, `MPI_Init` aborts the process."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from onward.errors import OnwardError

_LIBRARY_VARIABLE = "MPI4PY_LIBMPI"
_OPEN_MPI = "libmpi.so.40"


def choose_mpi_library() -> None:
    """mpi4py prefers the `mpich` wheel, which lacks PMIx: the protocol of Open MPI and `srun --mpi=pmix`."""
    variables = os.environ.keys()
    only_pmix = variables & {"PMIX_RANK", "OMPI_COMM_WORLD_SIZE"} and not variables & {"PMI_FD", "PMI_PORT"}
    if not only_pmix or _LIBRARY_VARIABLE in variables:
        return
    if find_spec("mpi4py") is None or not any(metadata.distributions(name="mpich")):
        return
    for library in _open_mpi_libraries():
        with suppress(OSError):
            ctypes.CDLL(library)
            os.environ[_LIBRARY_VARIABLE] = library
            return
    raise OnwardError(
        "Open MPI or `srun --mpi=pmix` has started this process. The `mpich` wheel cannot join it, and the "
        f"site's {_OPEN_MPI} was not found. Load the site's MPI module, set {_LIBRARY_VARIABLE} to the path "
        "of its library, or start the ranks with `--workers` or `srun --mpi=pmi2`."
    )


def _open_mpi_libraries() -> Iterator[str]:
    """The launcher's own if it names its folder, that on the PATH, and whichever the loader finds."""
    if folder := os.environ.get("OMPI_LIBDIR_LOC"):
        yield str(Path(folder, _OPEN_MPI))
    if tool := shutil.which("ompi_info"):
        yield from map(str, Path(tool).resolve().parents[1].glob(f"lib*/{_OPEN_MPI}"))
    yield _OPEN_MPI
