"""Lowers flash attention to attention.h, which reads strided operands without a copy."""

import math
from collections.abc import Sequence

import numpy as np

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS, arguments, round_up, source_of
from onward.backends.cpu.lowerings.matmul.kernel import Layout, Matrices
from onward.backends.cpu.lowerings.matmul.views import dense_layout, layout_of, matrices_of
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.ir import Node, Shape, TensorType, Value, constant, op
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.types import FLOAT32, INT32
from onward.passes.fusion.attention import MASKED_OUT, AttentionLimits
from onward.passes.fusion.loops.access import Access

ATTENTION_LIMITS = AttentionLimits(
    dtypes=[FLOAT32],
    # With fewer, the scores stay in the cache anyway, and keeping them is faster than recomputing them.
    min_queries=32,
    min_keys=256,
    # One head's keys and values must fit into the scratch memory.
    max_keys=1 << 20,
    max_head_size=256,
    max_elements=MAX_ELEMENTS - 1,
    has_dropout=False,
)
# The block sizes of attention.h.
_FORWARD_QUERIES, _BACKWARD_QUERIES, _KEYS = 48, 96, 192
_UNUSED = Layout.of((), (), ())


@lowering(ATTENTION)
def _forward(
    machine: Machine, node: Node, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Sequence[Value]:
    shape, saved = (y.shape for y in node.outputs)
    parts = _parts(machine, q, q.shape[-2] // _FORWARD_QUERIES)
    types = [TensorType(FLOAT32, _stored_shape(shape)), TensorType(FLOAT32, saved)]
    result, statistics = _call(machine, node, parts, [q, k, v], mask, [], [_result_layout(shape)], types)
    return [_heads_first(result), statistics]


@lowering(ATTENTION_GRADIENT)
def _backward(
    machine: Machine, node: Node, g: Value, result: Value, saved: Value, *operands: Value
) -> Sequence[Value]:
    q, k, v, mask = *operands[:3], operands[3] if operands[3:] else None
    parts = _parts(machine, q, k.shape[-2] // _KEYS)
    # Each head writes gradients of its own for the keys and values that it shares.
    shapes = [(*q.shape[:-2], *x.shape[-2:]) for x in (q, k, v)]
    stored = (parts, *_stored_shape(q.shape)), *map(_stored_shape, shapes[1:])
    types, written = [TensorType(FLOAT32, shape) for shape in stored], [*map(_result_layout, shapes)]
    # `g * result` has the same row sums as the weights times their gradients, in fewer terms.
    dense = [saved, (g * result).sum(-1)]
    dq, dk, dv = _call(machine, node, parts, [q, k, v, g], mask, dense, written, types)
    dq = _heads_first(dq.sum(0) if parts > 1 else dq.squeeze(0))
    return [dq, _summed_over_group(dk, k.shape), _summed_over_group(dv, v.shape)]


def _summed_over_group(stored: Value, shape: Shape) -> Value:
    """The gradient of keys or values of `shape`, from those of the consecutive heads that share them."""
    group = stored.size // math.prod(shape)
    if group > 1 and stored.ndim > 3 and stored.shape[-2] % group == 0:  # needs no transpose
        return _heads_first(stored.reshape((*stored.shape[:-2], -1, group, shape[-1])).sum(-2)).reshape(shape)
    by_head = _heads_first(stored)
    return (by_head.reshape((-1, group, *shape[-2:])).sum(1) if group > 1 else by_head).reshape(shape)


def _call(
    machine: Machine,
    node: Node,
    parts: int,
    viewed: Sequence[Value],
    mask: Value | None,
    dense: Sequence[Value],
    written: Sequence[Layout],
    types: Sequence[TensorType],
) -> Sequence[Value]:
    q, v = viewed[0], viewed[2]
    (*batch, queries, size), (keys, value_size) = q.shape, v.shape[-2:]
    backward, panel = node.op == ATTENTION_GRADIENT, machine.panel_width
    held_queries, held_keys = (
        (_BACKWARD_QUERIES, _KEYS) if backward else (_FORWARD_QUERIES, round_up(keys, panel))
    )
    stride = round_up(held_keys, 16) | 16  # an odd number of cache lines avoids conflict misses
    packed = round_up(max(size, value_size), panel) * held_keys
    floats = round_up((2 + 3 * backward) * packed + (1 + backward) * held_queries * stride, 32)
    operands = [_matrices(x, math.prod(batch)) for x in viewed]
    operands += [operands[0]] * (not backward)
    masking, mask_layout = _masking(mask, (*batch, queries, keys))
    layouts = *(x.layout for x in operands), mask_layout, *written, *[_UNUSED] * (3 - len(written))
    sizes = arguments(
        *(math.prod(batch), queries, keys, size, value_size, parts, backward, mask is not None),
        *(node.attrs["zero_nan_rows"], float(node.attrs["scale"]), floats, packed, stride),
        *(x.data.size for x in operands),
        *(table for layout in layouts for table in layout),
        *(np.arange(_KEYS), np.arange(held_queries) * stride),
    )
    kernel = Kernel("attention", source_of("ops/attention.h", machine), scratch=4 * floats * machine.threads)
    return call_kernel(kernel, [sizes, *(x.data for x in operands), *masking, *dense], types)


def _parts(machine: Machine, q: Value, most: int) -> int:
    """The number of tasks for each head, chosen so that all threads get equal work."""
    heads, threads = math.prod(q.shape[:-2]), machine.threads
    return 1 if heads >= 8 * threads else max(min(threads // math.gcd(heads, threads), most), 1)


def _masking(mask: Value | None, shape: Shape) -> tuple[list[Value], Layout]:
    """The mask, and for each of its rows the range of the keys that matter, and the first gap in that."""
    if mask is None:
        return [constant(0, INT32)] * 5, _UNUSED
    keys = shape[-1]
    mask = mask.expand((*mask.shape[:-1], keys))
    masked_out, places = mask < mask.max(-1, keepdims=True) - MASKED_OUT, constant(np.arange(keys), FLOAT32)

    def first(where: Value) -> Value:
        return -op.Where(where, -places, -keys).max(-1, keepdims=True)

    start, end = first(~masked_out), op.Where(masked_out, 0, places + 1).max(-1)
    gap = first(masked_out & (places > start))
    reach = start, end, gap, first(~masked_out & (places > gap))
    return [mask, *(x.astype(INT32) for x in reach)], dense_layout(mask.shape, shape)


def _matrices(x: Value, heads: int) -> Matrices:
    """One matrix for each head. If `x` has fewer, consecutive heads share."""
    matrices, factor = matrices_of(x, x.shape)
    data, layout = matrices if factor == 1 else Matrices(x, dense_layout(x.shape, x.shape))
    return Matrices(data, layout._replace(batch=layout.batch.repeat(heads // len(layout.batch))))


def _order(rank: int) -> list[int]:
    """Results are stored as [..., tokens, heads, size], as the projections around attention need them."""
    return [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 3 else list(range(rank))


def _stored_shape(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in _order(len(shape)))


def _result_layout(shape: Shape) -> Layout:
    return layout_of(
        Access.dense(math.prod(shape)).transposed(_stored_shape(shape), _order(len(shape))), shape
    )


def _heads_first(x: Value) -> Value:
    return op.Transpose(x, perm=_order(x.ndim))
