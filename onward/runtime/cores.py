"""The cores that this process may use."""

import os
from pathlib import Path


def allowed_cores() -> set[str]:
    """One name for each. Hardware threads of one core count once, as a second does not speed up a matmul."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return {_core_of(cpu) for cpu in cpus}


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text().strip()
    except OSError:
        return str(cpu)
