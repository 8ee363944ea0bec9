"""Finds the random ops that an export in training mode has left in a file."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import onnx_ir

from onward.frontend.imported.analysis.structure import label_of, made_by, operands, origin, some
from onward.frontend.imported.analysis.uses import VIEWS
from onward.ir.schema import RANDOM

DRAWS = RANDOM - {"Dropout"}
_COPIES = ("Cast", "CastLike", "Identity")


class Drop(NamedTuple):
    """Stochastic depth, or dropout that is spelled out: `x * mask / keep`. In inference it is `x`."""

    x: onnx_ir.Value
    mask: onnx_ir.Value
    keep: float


def find_drops(graph: onnx_ir.Graph) -> dict[onnx_ir.Node, Drop]:
    """Keyed by the node that gives the result. A mask without `/ keep` has no known inference form."""
    if not any(node.op_type in DRAWS for node in graph):
        return {}
    found: dict[onnx_ir.Node, Drop] = {}
    for node in graph:
        if node.op_type in ("Div", "Mul", "Where") and (drop := next(_drops(node), None)):
            found[node] = drop
    return found


def randomness_warning(nodes: Sequence[onnx_ir.Node], drops: Container[onnx_ir.Node]) -> str | None:
    """A warning if random ops other than `drops` reach an output."""
    draws = [node for node in nodes if node.op_type in DRAWS]
    if labels := [label_of(node) for node in draws if _reaches_output(node, drops)]:
        return (
            f"The model draws random numbers outside training too ({some(labels)}), so its answers and "
            "scores vary from run to run. Unless it is meant to sample, export it in evaluation mode."
        )
    return None


def _reaches_output(draw: onnx_ir.Node, drops: Container[onnx_ir.Node]) -> bool:
    pending, seen = list(draw.outputs), {draw}
    while pending:
        if (value := pending.pop()).is_graph_output():
            return True
        readers = [node for node in value.consumers() if node not in seen and node not in drops]
        seen.update(readers)
        pending.extend(output for node in readers for output in node.outputs)
    return False


def _drops(node: onnx_ir.Node) -> Iterator[Drop]:
    """The ways to read a node as a `Drop`. The scale may be on the result, the mask or the data."""
    product, scale = _unscaled(node.outputs[0])
    if where := made_by(product, "Where"):
        mask, x, other = operands(where)
        pairs = [(mask, x)] if _number(other) == 0 else []
    else:
        factors = operands(mul) if (mul := made_by(product, "Mul")) else []
        pairs = list(zip(factors, reversed(factors), strict=True))
    for first, second in pairs:
        mask, mask_scale = _unscaled(origin(first, _COPIES))
        if keep := _chance_of_one(mask):
            for x, own_scale in ((second, 1.0), _unscaled(second)):
                if math.isclose(scale * mask_scale * own_scale * keep, 1, rel_tol=1e-3):
                    yield Drop(x, mask, keep)


def _unscaled(value: onnx_ir.Value) -> tuple[onnx_ir.Value, float]:
    """`x` and `factor`, where `value` is `x * factor`."""
    if node := made_by(value, "Div", "Mul"):
        a, b = operands(node)
        if number := _number(b):
            return a, number if node.op_type == "Mul" else 1 / number
        if node.op_type == "Mul" and (number := _number(a)):
            return b, number
    return value, 1.0


def _chance_of_one(mask: onnx_ir.Value) -> float | None:
    """None unless `mask` holds random zeros and ones."""
    if (node := origin(mask, VIEWS).producer()) is None:
        return None
    if node.op_type == "Bernoulli":
        return _number(operands(node)[0])
    pair = made_by(operands(node)[0], "Add") if node.op_type == "Floor" else node
    if pair is None or not node.op_type.startswith(("Floor", "Greater", "Less")):
        return None
    for position, value in enumerate(operands(pair)):
        draw = made_by(origin(value, _COPIES), "RandomUniform", "RandomUniformLike")
        if draw and (bound := _number(operands(pair)[1 - position])) is not None and 0 <= bound <= 1:
            below = node.op_type == "Floor" or node.op_type.startswith("Less") == (position == 0)
            if (draw.attributes.get_float("low", 0), draw.attributes.get_float("high", 1)) == (0, 1):
                return bound if below else 1 - bound
    return None


def _number(value: onnx_ir.Value) -> float | None:
    """The stored number that fills `value`."""
    value = origin(value, (*VIEWS, "Expand"))
    if (filled := made_by(value, "ConstantOfShape")) and "value" in filled.attributes:
        stored = filled.attributes["value"].value
    else:
        stored = onnx_ir.convenience.get_const_tensor(value)
    return float(stored.numpy().item()) if stored is not None and stored.size == 1 else None
