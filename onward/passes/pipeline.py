"""The order in which the passes run."""

from dataclasses import dataclass

from onward.ir import Graph
from onward.ir.types import FLOAT64
from onward.passes.autodiff import decompose
from onward.passes.dumping import dumped
from onward.passes.fusion import fuse_batch_norms
from onward.passes.kernels import fall_back_to_float32
from onward.passes.layout import sink_transposes
from onward.passes.long_sums import split_long_sums
from onward.passes.lowering import Target, lower
from onward.passes.native import fuse_loops, lower_concats, lower_products
from onward.passes.pool_first import pool_first
from onward.passes.precision import widen_without_kernel
from onward.passes.products import fuse_products
from onward.passes.recompute import drop_marks, recompute
from onward.passes.schedule import schedule
from onward.passes.simplify import simplify


@dataclass(frozen=True)
class MemoryPlan:
    sequential: bool = False
    recompute_blocks: bool = False


LEAN = MemoryPlan()


def prepare(forward: Graph) -> Graph:
    """Readies a forward graph for autodiff."""
    graph = dumped("decompose", simplify(decompose(dumped("forward", forward))))
    graph = dumped("fuse_batch_norms", fuse_batch_norms(graph))
    return dumped("pool_first", pool_first(graph))


def finish(graph: Graph, target: Target, memory: MemoryPlan = LEAN) -> Graph:
    """Turns a graph into the one that `target` runs."""
    graph = dumped("simplify", simplify(dumped("step", graph)))
    graph = dumped("recompute", recompute(graph, blocks=memory.recompute_blocks))
    graph = dumped("lower", simplify(lower(graph, target)))
    graph = dumped("sink_transposes", simplify(sink_transposes(graph)))
    graph = dumped("fuse_products", split_long_sums(fuse_products(graph, target), target))
    if target.native:
        graph = dumped("lower_products", lower_concats(lower_products(graph, target), target.native))
    graph = dumped("widen", simplify(fall_back_to_float32(widen_without_kernel(graph, target), [FLOAT64])))
    if target.native:
        graph = dumped("fuse_loops", fuse_loops(graph, target.native))
    graph = drop_marks(graph)
    return dumped("final", graph if memory.sequential else schedule(graph))
