"""Passes: graph in, graph out. Internal."""

from onward.passes.autodiff import gradients
from onward.passes.cutting import cut
from onward.passes.dumping import dumping_passes
from onward.passes.frozen import split_frozen
from onward.passes.lowering import STANDARD, Target, expand_own_ops
from onward.passes.native import fuse_attention
from onward.passes.pipeline import LEAN, MemoryPlan, finish, prepare
from onward.passes.precision import has_low_precision, mix_precision, widen_without_kernel
from onward.passes.rank_order import describe_collectives, order_collectives

__all__ = [
    "LEAN",
    "STANDARD",
    "MemoryPlan",
    "Target",
    "cut",
    "describe_collectives",
    "dumping_passes",
    "expand_own_ops",
    "finish",
    "fuse_attention",
    "gradients",
    "has_low_precision",
    "mix_precision",
    "order_collectives",
    "prepare",
    "split_frozen",
    "widen_without_kernel",
]
