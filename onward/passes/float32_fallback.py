"""Computes in float32 where ONNX Runtime's CPU provider has no kernel for float64 or bfloat16."""

from collections.abc import Collection, Hashable
from functools import partial

from onward.errors import UnsupportedError
from onward.ir import Graph, Node, placeholder, replay, to_proto
from onward.ir.ort import open_session, plain_options
from onward.ir.schema import split_domain
from onward.ir.types import BFLOAT16, FLOAT64, DType
from onward.passes.precision import widen

# ORT itself falls back to float32 for float16.
_PARTLY_SUPPORTED = (FLOAT64, BFLOAT16)
_HAS_KERNEL: dict[Hashable, bool] = {}


def fall_back_to_float32(graph: Graph, dtypes: Collection[DType] = _PARTLY_SUPPORTED) -> Graph:
    """Puts casts around each standard op that ORT cannot run in one of `dtypes`."""
    graph = widen(graph, dtypes, lambda node: not split_domain(node.op)[0] and not _has_kernel(node))
    return graph.map_bodies(partial(fall_back_to_float32, dtypes=dtypes))


def _has_kernel(node: Node) -> bool:
    """Asks by opening a session, since listing the kernels crashes the GPU wheel where there is no GPU."""
    key = (node.op, *(value.dtype for value in (*node.operands, *node.outputs)))
    if key not in _HAS_KERNEL:
        inputs = {f"input{i}": placeholder(x.type) for i, x in enumerate(node.inputs) if x is not None}
        outputs = replay(node, [inputs.get(f"input{i}") for i in range(len(node.inputs))])
        alone = Graph(inputs, {f"output{i}": y for i, y in enumerate(outputs)})
        try:
            open_session(to_proto(alone), plain_options(threads=1))
            _HAS_KERNEL[key] = True
        except UnsupportedError:
            _HAS_KERNEL[key] = False
    return _HAS_KERNEL[key]
