"""Questions about reductions that several passes ask."""

from onward.ir.constants import ints_of
from onward.ir.value import Node


def is_regular(node: Node) -> bool:
    """Whether neither its first operand nor any output is empty or of unknown length."""
    return all(size > 0 for value in (*node.operands[:1], *node.outputs) for size in value.shape)


def reduced_axes(node: Node) -> list[int] | None:
    x, *axes = node.operands
    if axes and not axes[0].static:
        return None
    if axes and axes[0].size:
        return sorted({axis % x.ndim for axis in ints_of(axes[0])})
    return None if node.attrs["noop_with_empty_axes"] else list(range(x.ndim))
