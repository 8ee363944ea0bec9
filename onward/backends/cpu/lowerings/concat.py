"""Concat as a kernel (concat.h): a large one gets all threads, and a small one needs no node of its own."""

import math
from functools import partial

import numpy as np

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS, arguments, source_of
from onward.backends.cpu.machine import Machine
from onward.ir import Graph, Node, Value
from onward.ir.ops.kernel import Kernel, call_kernel


def lower_concats(graph: Graph, machine: Machine) -> Graph:
    """Runs after `sink_transposes`, because a transpose cannot move through a kernel."""

    def lower(node: Node, inputs: list[Value | None]) -> Value | None:
        if not _has_kernel(node):
            return None
        y, pieces = node.outputs[0], [x for x in inputs if x is not None and x.size]
        rows = math.prod(y.shape[: node.attrs["axis"]])
        starts = np.cumsum([0, *(x.nbytes // rows for x in pieces)])
        kernel = Kernel("Concat", source_of("ops/concat.h", machine))
        return call_kernel(kernel, [arguments(rows, len(pieces), starts), *pieces], [y.type])[0]

    if any(map(_has_kernel, graph.nodes)):
        graph = graph.rewrite(lower)
    return graph.map_bodies(partial(lower_concats, machine=machine))


def _has_kernel(node: Node) -> bool:
    y = node.outputs[0]
    if node.op != "Concat" or y.static or not (y.is_float or y.dtype.kind in "biu"):
        return False
    return min(y.shape) > 0 and y.nbytes < MAX_ELEMENTS
