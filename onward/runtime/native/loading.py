"""Loads compiled kernels, and points the nodes of a graph at them."""

import ctypes
import os
from collections.abc import Container, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from onward.ir import Array, Graph, Node, Value, emit
from onward.ir.bodies import nested_nodes
from onward.ir.native import KERNEL, Kernel, kernel_of
from onward.ir.ort import onnxruntime
from onward.ir.schema import split_domain
from onward.runtime.cores import allowed_cores
from onward.runtime.native.building import Unit, build
from onward.runtime.native.toolchain import SOURCES, NativeUnavailable

# An idle OpenMP thread waits about half a millisecond before it sleeps. That bridges two steps, and unlike
# the default of several milliseconds it leaves the core to ONNX Runtime's threads or to another rank.
_SPINS = "20000"
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "FusedMatMul", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
_WORTH_WAKING = 1 << 17  # elements


def prepare_session(graph: Graph, options: onnxruntime.SessionOptions) -> Graph:
    """The graph to open under `options`, which it amends. A graph without kernels changes nothing."""
    if not any(map(kernel_of, nested_nodes(graph))):
        return graph
    threads = options.intra_op_num_threads or len(allowed_cores())
    options.register_custom_ops_library(str(load_library()))
    # Two pools that spin on the same cores ruin each other.
    if any(map(_needs_threads, nested_nodes(graph))):
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    else:
        options.intra_op_num_threads = 1
    return _linked(graph, threads)


def load_library() -> Path:
    """The custom-op library, compiled and loaded."""
    (path,) = build([Unit((SOURCES / "custom_op.c").read_text())]).values()
    _load(path)
    return path


def library_of(kernel: Kernel) -> ctypes.CDLL:
    (path,) = build([_unit(kernel)]).values()
    return _load(path)


def _linked(graph: Graph, threads: int) -> Graph:
    """After: each kernel's node holds the address of a `Plan` (custom_op.c) in place of the source."""
    libraries = build(dict.fromkeys(map(_unit, filter(None, map(kernel_of, nested_nodes(graph))))))

    def link(bound: Container[Value], node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        if node.op != KERNEL:
            return None
        kernel = kernel_of(node)
        assert kernel is not None, "only the passes make these nodes"
        library = _load(libraries[_unit(kernel)])
        entries = [_address(library, name) for name in ("run", "setup", "teardown")]
        sizes = [-1 if x in bound or _is_sure(x) else x.size for x in node.operands]
        shapes = [number for y in node.outputs for number in (y.ndim, *y.shape)]
        plan = _plan((*entries, kernel.scratch, threads, len(inputs), len(node.outputs), *sizes, *shapes))
        attrs = {"plan": plan.ctypes.data, "label": kernel.name}
        return emit(KERNEL, inputs, attrs, types=[y.type for y in node.outputs])

    def link_all(graph: Graph, bound: Container[Value] = ()) -> Graph:
        return graph.rewrite(partial(link, bound)).map_bodies(link_all)

    return link_all(graph, set(graph.inputs.values()))


def _is_sure(value: Value) -> bool:
    """Whether it cannot have another size than its type says."""
    return value.static or value.made_by(KERNEL) is not None


def _needs_threads(node: Node) -> bool:
    """Whether a standard op has enough work to pay for waking ONNX Runtime's threads."""
    return split_domain(node.op)[1] in _PRODUCTS and sum(x.size for x in node.operands) >= _WORTH_WAKING


def _unit(kernel: Kernel) -> Unit:
    return Unit(kernel.source, kernel.onednn, kernel.exact)


@cache
def _plan(fields: tuple[int, ...]) -> Array:
    """Kept for good, like the library that it points into, so that it outlives every session."""
    return np.array(fields, np.int64)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@cache
def _load(path: Path) -> ctypes.CDLL:
    ours = os.environ.keys().isdisjoint(("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"))
    if ours:  # read once, when the first library brings OpenMP in
        os.environ["GOMP_SPINCOUNT"] = _SPINS
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise NativeUnavailable(f"a compiled kernel does not load: {error}") from None
    finally:
        if ours:
            os.environ.pop("GOMP_SPINCOUNT", None)
