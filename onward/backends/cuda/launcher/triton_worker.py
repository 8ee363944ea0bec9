"""A script that compiles Triton functions: one request on each line of its input, one reply for each.

It imports nothing of Onward's, so it starts neither MPI nor the user's program again.
"""

import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

_ALIGNED = [["tt.divisibility", 16]]
_THREADS_IN_WARP = 32


def compile_function(source: str, out: str, function: dict[str, Any], capability: int) -> None:
    """Writes the cubin, then a line with what a launch must know."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    spec = importlib.util.spec_from_file_location("kernel", source)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    jitted, pointers = getattr(module, function["name"]), function["pointers"]
    if len(jitted.arg_names) != len(pointers):
        raise ValueError(f"it has {len(jitted.arg_names)} parameters, but gets {len(pointers)} buffers")
    hints = {(i,): _ALIGNED for i in range(len(pointers)) if function["aligned"]}
    kernel = triton.compile(
        ASTSource(jitted, dict(zip(jitted.arg_names, pointers, strict=True)), attrs=hints),
        target=GPUTarget("cuda", capability, _THREADS_IN_WARP),
        options=function["options"],
    )
    facts = kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise ValueError("it needs scratch memory on the GPU")
    launch = {
        "entry": facts.name,
        "parameters": _count_parameters(kernel.asm["ptx"], len(pointers)),
        "threads": facts.num_warps * _THREADS_IN_WARP,
        "shared_bytes": facts.shared,
    }
    Path(out).write_bytes(kernel.asm["cubin"] + b"\n" + json.dumps(launch).encode())


def _count_parameters(ptx: str, buffers: int) -> int:
    """Triton appends two pointers to scratch memory. With any other list, a launch would pass garbage."""
    (listed,) = re.findall(r"\.entry\s+\w+\s*\(([^)]*)\)", ptx)
    types = re.findall(r"\.param\s+\.(\w+)", listed)
    if len(types) != buffers + 2 or not {"u64", "b64"}.issuperset(types):
        raise ValueError(f"its code takes ({', '.join(types)}), which is not {buffers + 2} pointers")
    return len(types)


def _reason(error: BaseException) -> str:
    """Triton wraps an error in one for each function that it was in, and those quote the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines() or [repr(error)]
    return next((line for line in lines if re.match(r"ptxas.*(error|fatal) +:", line)), lines[0])


def main() -> None:
    sys.path[:] = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Triton prints when it fails
    for line in sys.stdin:
        try:
            compile_function(**json.loads(line))
            failure = None
        except Exception as error:
            failure = _reason(error)
        print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    main()
