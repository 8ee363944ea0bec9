"""Starts real ranks."""

import os
import subprocess
import sys
from pathlib import Path

from onward.runtime.distributed.launch import find_mpiexec

ROOT = Path(__file__).resolve().parents[1]
# Far above what a launch takes: it only keeps a deadlock from hanging the suite.
PATIENCE = 240


def start(ranks, *arguments, **environment):
    """Python with `arguments`, under mpiexec unless `ranks` is None."""
    launcher = [] if ranks is None else [find_mpiexec(), "-n", str(ranks)]
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """The exit code and the output."""
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return process.returncode, output


def launch(ranks, *arguments, **environment):
    return finish(start(ranks, *arguments, **environment))
