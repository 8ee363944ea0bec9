"""The passes that precede autodiff. `Backend.finish` has those that follow it."""

from dataclasses import dataclass

from onward.ir import Graph
from onward.passes.autodiff import decompose
from onward.passes.dumping import dumped
from onward.passes.fusion.batch_norm import fuse_batch_norms
from onward.passes.pool_first import pool_first
from onward.passes.simplify import simplify


@dataclass(frozen=True)
class MemoryPlan:
    sequential: bool = False
    recompute_blocks: bool = False


LEAN = MemoryPlan()


def prepare(forward: Graph) -> Graph:
    """Prepares a forward graph for autodiff."""
    graph = dumped("decompose", simplify(decompose(dumped("forward", forward))))
    graph = dumped("fuse_batch_norms", fuse_batch_norms(graph))
    return dumped("pool_first", pool_first(graph))
