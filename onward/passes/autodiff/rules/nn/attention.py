"""Flash attention."""

from collections.abc import Sequence

from onward.ir import Node, emit
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT
from onward.passes.autodiff.registry import Cotangents, joint


@joint(ATTENTION)
def _attention(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    assert not any(wanted[3:]), "a mask that may train is not fused"
    types = [x.type for x in node.operands[:3]]
    found = emit(ATTENTION_GRADIENT, [incoming[0], *node.outputs, *node.inputs], node.attrs, types=types)
    return [*found, *[None] * len(node.inputs[3:])]
