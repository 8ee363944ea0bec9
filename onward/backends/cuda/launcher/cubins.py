"""Compiles the Triton functions of fused nodes into cubins. This needs no GPU."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from onward.backends.backend import BackendUnavailable
from onward.backends.compiling.cache import Job, compiled, content_of
from onward.backends.cuda.calls import GpuKernel, Launch
from onward.ir import DType, Graph, Node, TensorType
from onward.ir.bodies import nested_nodes
from onward.ir.ops.kernel import kernel_of

_WORKER = Path(__file__).with_name("triton_worker.py")
_FIRST_TRITON = (3, 6)
_MAX_WORKERS = 16  # each takes a second to start, and some hundred megabytes
_MAX_GRID = (2**31 - 1, 65535, 65535)
_POINTERS = {"bool": "*i1", "bfloat16": "*bf16"}
_KINDS = {"f": "fp", "i": "i", "u": "u"}


class Function(NamedTuple):
    """A Triton function, and how it is called."""

    source: str
    name: str
    types: tuple[TensorType, ...]
    aligned: bool  # whether every pointer is a multiple of 16
    warps: int
    stages: int
    exact: bool


class Cubin(NamedTuple):
    image: bytes
    entry: str
    parameters: int  # the function's own pointers, and then those that must be null
    threads: int
    shared_bytes: int


def functions_in(graph: Graph) -> Iterator[Function]:
    outer = set(graph.nodes)
    for node in nested_nodes(graph):
        if isinstance(kernel := kernel_of(node), GpuKernel):
            launches = (call for call in kernel.calls if isinstance(call, Launch))
            yield from (function_of(node, launch, in_body=node not in outer) for launch in launches)


def function_of(node: Node, launch: Launch, *, in_body: bool) -> Function:
    """Every allocation is aligned, and so is every place in a bucket or in scratch memory.

    Only a body gets tensors that may not be: those of a Scan are slices of its sequences.
    """
    kernel, buffers = kernel_of(node), (*node.operands, *node.outputs)
    assert kernel is not None
    if len(launch.grid) > len(_MAX_GRID) or any(n > m for n, m in zip(launch.grid, _MAX_GRID, strict=False)):
        raise BackendUnavailable(f"{kernel.name} needs a grid of {launch.grid}, which CUDA does not allow")
    types = tuple(buffers[position].type for position in launch.buffers)
    return Function(
        kernel.source, launch.function, types, not in_body, launch.warps, launch.stages, kernel.exact
    )


def compile_functions(functions: Iterable[Function], capability: int) -> dict[Function, Cubin]:
    """`capability` is as in `sm_90`. Give all functions at once, since each call starts new processes."""
    with ExitStack() as stack:
        workers = _Workers(stack)
        jobs = {function: _job(function, capability, workers) for function in dict.fromkeys(functions)}
        return {function: _read(path) for function, path in compiled(jobs, _MAX_WORKERS).items()}


@cache
def find_triton() -> str:
    """Its version, without the import, which is slow. Not every build's distribution is called `triton`."""
    spec = importlib.util.find_spec("triton")
    text = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    if (version := re.search(r"__version__ = ['\"]((\d+)\.(\d+)[^'\"]*)", text)) is None:
        raise BackendUnavailable("Triton is missing (pip install 'onward[cuda]')")
    if (int(version[2]), int(version[3])) < _FIRST_TRITON:
        raise BackendUnavailable(f"Triton {version[1]} is too old (pip install 'triton>=3.6')")
    return version[1]


def _job(function: Function, capability: int, workers: "_Workers") -> Job:
    options = {"num_warps": function.warps, "num_stages": function.stages}
    options |= dict.fromkeys(("enable_fp_fusion", "enable_reflect_ftz"), not function.exact)
    pointers = [_pointer(type_.dtype) for type_ in function.types]
    how = {"name": function.name, "pointers": pointers, "aligned": function.aligned, "options": options}
    request = {"function": how, "capability": capability}
    settings = [json.dumps(request), find_triton(), json.dumps(_tool_paths()), _worker_source()]
    return Job(function.source, settings, (".py", ".cubin"), partial(workers.compile, request))


def _pointer(dtype: DType) -> str:
    return _POINTERS.get(dtype.name) or f"*{_KINDS.get(dtype.kind, dtype.name)}{8 * dtype.itemsize}"


def _tool_paths() -> dict[str, str]:
    """Triton's other variables, such as TRITON_INTERPRET, would change what it makes."""
    return {name: os.environ[name] for name in sorted(os.environ) if re.fullmatch(r"TRITON_\w+_PATH", name)}


@cache
def _worker_source() -> str:
    return _WORKER.read_text()


def _read(path: Path) -> Cubin:
    image, _, launch = content_of(path).rpartition(b"\n")
    return Cubin(image, **json.loads(launch))


class _Workers:
    """Processes that start when they are first needed, and end with `stack`. A crash costs only them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._idle: list[subprocess.Popen[str]] = []

    def compile(self, request: dict[str, Any], source: Path, out: Path) -> None:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start()
        assert worker.stdin and worker.stdout
        line = json.dumps(request | {"source": str(source), "out": str(out)}) + "\n"
        with suppress(BrokenPipeError):  # unbuffered, so that closing the pipe cannot fail again
            os.write(worker.stdin.fileno(), line.encode())
        reply = worker.stdout.readline()
        if failure := json.loads(reply) if reply else f"its process ended with code {worker.wait()}":
            raise BackendUnavailable(
                f"Triton cannot compile {request['function']['name']} in {source}: {failure}"
            )
        self._idle.append(worker)

    def _start(self) -> "subprocess.Popen[str]":
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        # Triton's own cache is not known to be private, and would hold a second copy.
        environment |= _tool_paths() | {"TRITON_CACHE_DIR": folder, "TMPDIR": folder}
        worker = subprocess.Popen(
            # Without -B, Python would leave bytecode of the kernels in the cache.
            [sys.executable, "-B", "-P", _WORKER, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
        )
        self._stack.enter_context(worker)
        self._stack.callback(worker.kill)
        return worker
