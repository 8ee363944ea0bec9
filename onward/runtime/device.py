"""Where a step runs, and on how many threads."""

import os
from dataclasses import dataclass

from onward.errors import OnwardError


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


CPU = Device()


def count_threads(requested: int | None, share: int | None = None) -> int:
    """The threads of a session; 0 leaves the choice to ONNX Runtime, which takes one for each core.

    `share` is this rank's part of the cores, where ranks must split them.
    """
    if requested is not None:
        if requested < 1:
            raise OnwardError(f"threads must be at least 1, not {requested}.")
        return requested
    if (usual := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return int(usual)
    if share is not None:
        return share
    # ONNX Runtime counts the host's cores, not those that this process may use.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 0 if allowed is None or allowed == os.cpu_count() else allowed
