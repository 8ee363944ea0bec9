"""Where a step runs, and on how many threads."""

import os
import re
import warnings
from dataclasses import dataclass

from onward.errors import OnwardError, OnwardWarning
from onward.runtime.cuda import probe


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


CPU = Device()


def find_device(name: str, local_rank: int = 0, local_size: int = 1) -> Device:
    """The ranks of a host take one GPU each, counting up from the one that is named."""
    asked = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(name).strip().lower())
    if asked is None:
        raise OnwardError(f"There is no device {name!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    if asked[0] == "cpu" or (asked[0] == "auto" and not probe.count_gpus()):
        return CPU
    first, count = int(asked[1] or 0), probe.count_gpus()
    if count == 1 and os.environ.get("CUDA_VISIBLE_DEVICES"):  # as when a launcher deals the GPUs out
        local_rank, local_size = 0, 1
    obstacles = probe.what_is_missing()
    if count and first + local_size > count:
        wanted = f"cuda:{first}" + (f" to cuda:{first + local_size - 1}" if local_size > 1 else "")
        obstacles.append(f"This needs {wanted}, but the last GPU of this host is cuda:{count - 1}.")
    obstacles = obstacles or probe.why_kernels_fail(first + local_rank)
    if not obstacles:
        return Device("cuda", first + local_rank)
    if asked[0] != "auto":
        raise OnwardError(f"CUDA cannot be used. {' '.join(obstacles)} To go without, use --device cpu.")
    warnings.warn(
        f"Training on the CPU, though there is a GPU. {' '.join(obstacles)}", OnwardWarning, stacklevel=3
    )
    return CPU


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
