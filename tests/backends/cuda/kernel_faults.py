"""The known faults of ONNX Runtime's CUDA kernels, for the stand-in. Where a GPU is silent, this asserts."""

import math

import numpy as np

from onward.ir import Graph, TensorType, emit, op
from onward.ir.graph import views_of
from onward.ir.ops.indexing import iota
from onward.ir.ops.kernel import KERNEL
from onward.ir.ops.window import PADDING, pool_window
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32

_LOW = (FLOAT16, BFLOAT16)


def all_nodes(graph):
    for node in graph.nodes:
        yield node
        for body in node.attrs.values():
            if isinstance(body, Graph):
                yield from all_nodes(body)


def refusal_under_capture(graph):
    for node in graph.nodes:
        if node.op == "Concat" and len(node.inputs) > 32:
            return f"CUDA Concat supports at most 32 inputs during capture, but got {len(node.inputs)}"
        if node.op == "Mod" and not node.outputs[0].is_float and not node.operands[1].static:
            return "CUDA Mod with an integer divisor that is not a constant cannot be captured"
    return None


def check(graph):
    for node in all_nodes(graph):
        y = node.outputs[0]
        if node.op in (KERNEL, "Reshape", "Shape"):
            continue
        assert all(x.size < 2**31 for x in (*node.operands, *node.outputs)), f"{node} overflows int32"
        if node.op == "ScatterElements" and node.attrs["reduction"] != "none":
            assert y.is_float, f"{node} reduces the bits of integers as floats"
        if node.op in ("Clip", "Gather", "Pad", "Transpose"):
            unwritten = y.size - math.ceil(np.float32(y.size) / 256) * 256
            assert unwritten <= 0 or _spare(graph, y) >= unwritten, f"{node} leaves its end unwritten"
    owners = views_of(graph, graph.updates)
    for old, new in graph.updates.items():
        if (gemm := new.made_by("Gemm")) and gemm.operands[2:] and owners.get(gemm.operands[2]) is old:
            assert 1 not in new.shape, f"{gemm} broadcasts its addend onto itself"


def _spare(graph, y):
    """How many elements at the end of `y` nothing reads."""
    readers = graph.readers[y]
    return y.size - readers[0].outputs[0].size if [node.op for node in readers] == ["Slice"] else 0


def as_cuda_computes(graph):
    """A graph for the CPU provider that rounds each 16-bit result, and pools as the CUDA kernel does."""
    return graph.rewrite(_max_pool).rewrite(_through_float32).map_bodies(as_cuda_computes)


def _through_float32(node, inputs):
    if (
        node.op in ("Cast", KERNEL)
        or "captured" in node.attrs
        or all(x.dtype not in _LOW for x in node.operands)
    ):
        return None
    wide = [x.astype(FLOAT32) if x is not None and x.dtype in _LOW else x for x in inputs]
    types = [TensorType(FLOAT32, y.shape) if y.dtype in _LOW else y.type for y in node.outputs]
    outputs = emit(node.op, wide, node.attrs, types=types)
    return [new.astype(old.dtype) for new, old in zip(outputs, node.outputs, strict=True)]


def _max_pool(node, inputs):
    """The search starts from `first - 1`. If nothing is above that, each coordinate stays -1."""
    if node.op != "MaxPool":
        return None
    (x,), y = inputs, node.outputs[0]
    window = pool_window(node.attrs, x, y)
    if len(node.outputs) == 1 and max(window.dilations) == 1:
        return None
    values, indices = emit("MaxPool", [x], node.attrs, types=[y.type, y.type._replace(dtype=np.dtype("i8"))])
    firsts = [next(pixel for pixel in taps if pixel != PADDING) for taps in window.sources().T]
    first = x.reshape((*x.shape[:2], window.pixels)).take(firsts, axis=2).reshape(y.shape)
    found = values > first - 1
    planes = iota(y.shape[:2] + (1,) * window.rank) * window.pixels
    astray = planes - sum(math.prod(window.input[axis + 1 :]) for axis in range(window.rank))
    indices = op.Where(found, indices, astray)
    return [op.Where(found, values, x.reshape((x.size,)).take(indices)), indices][: len(node.outputs)]
