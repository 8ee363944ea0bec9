"""Padding with zeros. ONNX Runtime's Pad moves single elements, and would need casts for bfloat16."""

import math

import numpy as np

from onward.backends.cuda.kernels.windows import KERNEL_FLOATS, gather_pixels
from onward.ir import Graph, Node, Shape, TensorType, Value, array_of, ints_of
from onward.ir.ops.reductions import is_regular


def zero_padded(x: Value, before: Shape, shape: Shape) -> Value:
    """A channels-last `x` amid zeros, `before` pixels into each axis. The channels grow at their end."""
    if shape == x.shape and not any(before):
        return x
    return gather_pixels(
        "Pad",
        {"x": x},
        {"y": TensorType(x.dtype, shape)},
        (1,) * len(before),
        locate=[f"j = i - {count}" for count in before],
        start="",
        step="tl.store(y + out, tl.load(x + at, found, 0.0), wanted)",
        end="",
    )[0]


def lower_pads(graph: Graph) -> Graph:
    """Expects settled layouts. Afterwards no Pad adds a known number of zeros to floats."""

    def rule(node: Node, inputs: list[Value | None]) -> Value | None:
        x = inputs[0] if node.op == "Pad" and _adds_zeros(node) else None
        return None if x is None else _pad(node, x)

    return graph.rewrite(rule).map_bodies(lower_pads)


def _adds_zeros(node: Node) -> bool:
    x, _, fill, *_ = (*node.inputs, None)
    is_known = is_regular(node) and all(other.static for other in node.operands[1:])
    if x is None or x.dtype not in KERNEL_FLOATS or not is_known or node.attrs["mode"] != "constant":
        return False
    return fill is None or not any(array_of(fill).tobytes())


def _pad(node: Node, x: Value) -> Value:
    pads, axes = node.operands[1], (*node.inputs, None, None)[3]
    shape, before = node.outputs[0].shape, np.zeros(x.ndim, int)
    before[list(range(x.ndim) if axes is None else ints_of(axes))] = ints_of(pads)[: pads.size // 2]
    # What follows the last padded axis moves as one run, like the channels of a pixel.
    count = max(
        (axis + 1 for axis in range(x.ndim) if before[axis] or shape[axis] != x.shape[axis]), default=0
    )
    old, new = ((1, *sizes[:count], math.prod(sizes[count:])) for sizes in (x.shape, shape))
    return zero_padded(x.reshape(old), tuple(before[:count].tolist()), new).reshape(shape)
