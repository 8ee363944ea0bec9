"""Looks through transposes, slices and other views, so that a kernel reads its operands without a copy."""

from collections.abc import Collection
from typing import NamedTuple

from onward.ir import Value, scalar_of
from onward.ir.schema import BARRIER, RESHAPES
from onward.passes.fusion.gemm import is_moderate
from onward.passes.fusion.loops.access import Access, output_views


class Origin(NamedTuple):
    """A value, described as the elements of `data` at `access`, times `factor`."""

    data: Value
    access: Access
    factor: float = 1


def itself(x: Value) -> Origin:
    return Origin(x, Access.dense(x.size))


def origin_of(y: Value, also: Collection[str]) -> Origin:
    """The earliest value of which `y` is a strided view.

    `also` may name Mul, to look through constant factors, and the barrier that recomputation adds.
    """
    node = y.made_by("Expand", "Gather", "Slice", "Split", "Transpose", *RESHAPES, *also)
    if node is None or y.static or not all(operand.static for operand in node.operands[1:]):
        return itself(y)
    x = node.operands[0]
    if min(x.shape, default=1) < 1:
        return itself(y)
    views, keeps_order = output_views(node), node.op in RESHAPES or node.op == BARRIER
    for data, access, factor in (origin_of(x, also), itself(x)):
        if node.op == "Mul" and (scale := scalar_of(node.operands[1])) and is_moderate(factor * scale):
            return Origin(data, access, factor * scale)
        found = access if keeps_order else views[node.outputs.index(y)](access) if views else None
        if found is not None and found.by_axis(y.shape) is not None:
            return Origin(data, found, factor)
    return itself(y)
