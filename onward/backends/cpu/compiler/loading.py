"""Loads compiled kernels, and points the nodes of a graph at them."""

import ctypes
import os
from collections.abc import Container, Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from onward.backends.backend import BackendUnavailable
from onward.backends.compiling.plans import inner_bytes, tensor_fields
from onward.backends.cpu.compiler.building import Unit, build
from onward.backends.cpu.compiler.bundles import Bundle, bundled
from onward.backends.cpu.compiler.toolchain import SOURCES
from onward.ir import Array, Graph, Node, Value, emit, replay, scope
from onward.ir.bodies import nested_nodes
from onward.ir.ops.kernel import KERNEL, Kernel, kernel_of
from onward.ir.ort import onnxruntime
from onward.ir.schema import split_domain
from onward.runtime import Program, profiling
from onward.runtime.cores import allowed_cores

# An idle OpenMP thread waits about half a millisecond before it sleeps. That bridges two steps, and unlike
# the default of several milliseconds it leaves the core to ONNX Runtime's threads or to another rank.
_SPINS = "20000"
_HEAVY_OPS = ("Conv", "ConvTranspose", "Einsum", "FusedMatMul", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
_MIN_THREADED_SIZE = 1 << 17  # elements


class NativeProgram(Program):
    def _link(self, graph: Graph, options: onnxruntime.SessionOptions) -> Graph:
        """Under the profiler no two kernels share a node, so that each is timed."""
        if not any(map(kernel_of, nested_nodes(graph))):
            return graph
        threads = options.intra_op_num_threads or len(allowed_cores())
        options.register_custom_ops_library(str(load_library()))
        # ONNX Runtime's thread pool and OpenMP's slow each other down if both spin on the same cores.
        if any(map(_needs_threads, nested_nodes(graph))):
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        else:
            options.intra_op_num_threads = 1
        return _linked(graph, threads, apart=profiling.active.get() is not None)


def load_library() -> Path:
    """The custom-op library, compiled and loaded."""
    (path,) = build([Unit((SOURCES / "custom_op.c").read_text())]).values()
    _load(path)
    return path


def library_of(kernel: Kernel) -> ctypes.CDLL:
    (path,) = build([_unit(kernel)]).values()
    return _load(path)


def _linked(graph: Graph, threads: int, *, apart: bool) -> Graph:
    """Turns each bundle of kernels into a node that holds the address of a `Plan` (custom_op.c)."""
    libraries = build(dict.fromkeys(map(_unit, filter(None, map(kernel_of, nested_nodes(graph))))))

    def link(graph: Graph, bound: Container[Value] = ()) -> Graph:
        new: dict[Value | None, Value] = {}
        for item in bundled(graph, apart=apart):
            if isinstance(item, Node):
                with scope(item.scope):
                    outputs = replay(item, [new.get(x, x) for x in item.inputs])
            else:
                plan = _plan(tuple(_plan_fields(item, libraries, bound, threads)))
                attrs = {"plan": plan.ctypes.data, "label": _kernel(item.nodes[0]).name}
                with scope(item.nodes[0].scope if len(item.nodes) == 1 else ""):
                    inputs, types = [new.get(x, x) for x in item.inputs], [y.type for y in item.outputs]
                    outputs = emit(KERNEL, inputs, attrs, types=types)
            new.update(zip(item.outputs, outputs, strict=True))
        return Graph(graph.inputs, {name: new.get(y, y) for name, y in graph.outputs.items()}).map_bodies(
            link
        )

    return link(graph, set(graph.inputs.values()))


def _plan_fields(
    bundle: Bundle, libraries: Mapping[Unit, Path], bound: Container[Value], threads: int
) -> Iterator[int]:
    nodes, inputs, outputs, inner = bundle
    yield from (threads, len(nodes), inner_bytes(inner), *tensor_fields(inputs, outputs, inner, bound))
    places = {value: i for i, value in enumerate([*inputs, *outputs, *inner])}
    for node in nodes:
        kernel = _kernel(node)
        yield from _entries(libraries[_unit(kernel)])
        layer = _text(node.scope if len(nodes) > 1 else "").ctypes.data
        yield from (layer, kernel.scratch, len(node.operands), len(node.outputs))
        yield from (places[value] for value in (*node.operands, *node.outputs))


def _kernel(node: Node) -> Kernel:
    kernel = kernel_of(node)
    assert kernel is not None, "only the passes make these nodes"
    return kernel


def _needs_threads(node: Node) -> bool:
    """Whether a standard op has enough work to pay for waking ONNX Runtime's threads."""
    return split_domain(node.op)[1] in _HEAVY_OPS and sum(x.size for x in node.operands) >= _MIN_THREADED_SIZE


def _unit(kernel: Kernel) -> Unit:
    return Unit(kernel.source, kernel.onednn, kernel.exact)


@cache
def _plan(fields: tuple[int, ...]) -> Array:
    """Never freed, like the library that it points into, so that it outlives every session."""
    return np.array(fields, np.int64)


@cache
def _text(text: str) -> Array:
    """A C string that is never freed."""
    return np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8)


@cache
def _entries(path: Path) -> list[int]:
    functions = (getattr(_load(path), name, None) for name in ("run", "setup", "teardown"))
    return [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions]  # type: ignore[arg-type]


@cache
def _load(path: Path) -> ctypes.CDLL:
    ours = os.environ.keys().isdisjoint(("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"))
    if ours:  # read once, when the first library brings OpenMP in
        os.environ["GOMP_SPINCOUNT"] = _SPINS
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendUnavailable(f"a compiled kernel does not load: {error}") from None
    finally:
        if ours:
            os.environ.pop("GOMP_SPINCOUNT", None)
