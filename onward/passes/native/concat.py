"""Large concatenations on all threads (concat.h). Beside the kernels, ONNX Runtime has only one."""

import math
from functools import partial

import numpy as np

from onward.ir import Graph, Node, Value
from onward.ir.native import Kernel, Machine, call_kernel
from onward.passes.native.arguments import MOST_ELEMENTS, arguments, source_of

_LEAST_BYTES = 1 << 17


def lower_concats(graph: Graph, machine: Machine) -> Graph:
    """Before: transposes have sunk, which they cannot do through a kernel."""

    def lower(node: Node, inputs: list[Value | None]) -> Value | None:
        if not _is_large_concat(node):
            return None
        y, pieces = node.outputs[0], [x for x in inputs if x is not None and x.size]
        rows = math.prod(y.shape[: node.attrs["axis"]])
        starts = np.cumsum([0, *(x.nbytes // rows for x in pieces)])
        kernel = Kernel("Concat", source_of("concat.h", machine))
        return call_kernel(kernel, [arguments(rows, len(pieces), starts), *pieces], [y.type])[0]

    if machine.threads > 1 and any(map(_is_large_concat, graph.nodes)):
        graph = graph.rewrite(lower)
    return graph.map_bodies(partial(lower_concats, machine=machine))


def _is_large_concat(node: Node) -> bool:
    y = node.outputs[0]
    return (
        node.op == "Concat" and not y.static and min(y.shape) > 0 and _LEAST_BYTES <= y.nbytes < MOST_ELEMENTS
    )
