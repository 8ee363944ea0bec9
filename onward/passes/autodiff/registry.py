"""The four ways to register an op's gradient: `define`, `joint`, `composite` and `flat`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from onward.ir import Node, Value
from onward.ir.reading.function_bodies import has_body
from onward.ir.schema import OPSET

# One cotangent for each output or each input of a node. None stands for zero.
Cotangents = Sequence[Value | None]
# (cotangent of the output, the output, *inputs, **attributes) -> cotangent of one input, or None for zero.
# It may keep the output's broadcast shape: the engine sums it down.
InputRule = Callable[..., Value | None]
# (node, cotangent of each output, whether each input is wanted) -> cotangent of each input.
JointRule = Callable[[Node, Cotangents, Sequence[bool]], Cotangents]
# (node, *inputs) -> the node's outputs, computed by simpler ops.
Composite = Callable[..., Value | Sequence[Value]]

INPUT_RULES: dict[str, dict[int, InputRule | None]] = {}
JOINT_RULES: dict[str, JointRule] = {}
COMPOSITES: dict[str, Composite] = {}
FLAT: set[str] = set()

_Function = TypeVar("_Function", bound=Callable[..., object])


def define(op: str, *rules: InputRule | None) -> None:
    """One rule for each input, in order; None marks an input that has no gradient by nature.

    A wanted input beyond the last rule is refused, so that a forgotten one is never a silent zero.
    """
    INPUT_RULES[op] = dict(enumerate(rules))


def joint(*ops: str) -> Callable[[JointRule], JointRule]:
    """One rule for the whole node: for several outputs, variadic inputs, or work that the inputs share."""
    return _registrar(JOINT_RULES, ops)


def composite(*ops: str) -> Callable[[Composite], Composite]:
    """An op that is replaced by simpler ones before autodiff, and so needs no rule."""
    return _registrar(COMPOSITES, ops)


def flat(*ops: str) -> None:
    """Ops whose derivative is zero wherever it exists."""
    FLAT.update(ops)


def is_differentiable(op: str) -> bool:
    """An op without a rule is differentiated through the function body that the standard gives it."""
    return op in INPUT_RULES or op in JOINT_RULES or op in COMPOSITES or op in FLAT or has_body(op, OPSET)


def _registrar(table: dict[str, _Function], ops: Sequence[str]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(ops, function))
        return function

    return register
