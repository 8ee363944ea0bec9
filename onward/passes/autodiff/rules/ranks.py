"""Every rank's loss depends on a sum over the ranks, so the cotangents are summed in turn."""

from onward.ir.ops.collectives import SUM, sum_over_ranks
from onward.passes.autodiff.registry import define

define(SUM, lambda g, y, x: sum_over_ranks(g))
