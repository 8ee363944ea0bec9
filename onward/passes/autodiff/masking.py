"""Masks a cotangent, as the gradient of a ReLU does, without turning an infinity into NaN."""

from collections import deque
from collections.abc import Callable, Container

from onward.ir import Node, Value, op, scalar_of
from onward.ir.schema import ELEMENTWISE, RESHAPES
from onward.passes.patterns import AnyOf, Capture, Op, Scalar

_PASSES_INFINITY = ELEMENTWISE | RESHAPES | {"Concat", "Expand", "Pad", "ReduceSum", "Slice", "Transpose"}
_LOOK_BACK = 24  # nodes; a bound keeps autodiff linear in the size of the graph
_ROOT_DERIVATIVE = AnyOf(
    Op("Div", "_", Op("Sqrt", "x")),
    Op("Pow", "x", Capture(where=lambda exponent: (known := scalar_of(exponent)) is None or known < 0)),
)
_PLUS_EPSILON = Op("Add", "_", Scalar(where=lambda epsilon: epsilon > 0))


def gated(g: Value, keep: Value) -> Value:
    """`g` where `keep` holds, else zero.

    Multiplying by the mask is several times faster than `Where`, but turns an infinity into NaN. In
    `sqrt(relu(x))` or `acos(clip(x))` the cotangent is infinite just where it is dropped.
    """
    return op.Where(keep, g, 0) if comes_from(g, _PASSES_INFINITY, _has_pole) else g.masked(keep)


def comes_from(g: Value, through: Container[str], matches: Callable[[Node], bool]) -> bool:
    """Whether `g` comes from a node that `matches`, directly or through a few of the ops in `through`."""
    pending = deque([g])
    for _ in range(_LOOK_BACK):
        if not pending:
            break
        node = pending.popleft().node
        if node is not None and matches(node):
            return True
        if node is not None and node.op in through:
            pending.extend(x for x in node.operands if x.node is not None and x.is_float and not x.static)
    return False


def _has_pole(node: Node) -> bool:
    """Whether this is the derivative of a root, which is infinite at zero, with no epsilon to guard it."""
    found = _ROOT_DERIVATIVE.match(node.outputs[0])
    return found is not None and not found["x"].static and not _PLUS_EPSILON.match(found["x"])
