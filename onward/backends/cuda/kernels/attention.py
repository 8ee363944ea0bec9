"""Lowers flash attention to sources/attention.triton, which reads strided operands without a copy.

No kind of mask is special. Small tables say which part of each row and column of the mask matters, so the
kernels skip the blocks that a causal mask, a window or padding rules out, and read only the mask's edges.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onward.backends.backend import Backend
from onward.backends.cuda.calls import GpuKernel, Launch
from onward.backends.cuda.kernels.attention_views import View, broadcast_view, result_view, view_of
from onward.backends.cuda.kernels.registry import lowering
from onward.backends.cuda.kernels.sources import count_blocks, dot_precision, padded_size, specialised
from onward.ir import Node, TensorType, Value, constant, op
from onward.ir.ops.flash_attention import ATTENTION, ATTENTION_GRADIENT
from onward.ir.ops.kernel import call_kernel
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from onward.passes.fusion.attention import MASKED_OUT, AttentionLimits

ATTENTION_LIMITS = AttentionLimits(
    dtypes=[FLOAT32, FLOAT16, BFLOAT16],
    min_queries=1,
    min_keys=1,
    max_keys=1 << 24,  # the tables count in float32
    max_head_size=256,
    max_elements=(1 << 30) - 1,  # offsets are int32, and there are two statistics for each query
    has_dropout=True,
)
# Up to this length, reading the tables would cost about as much as skipping saves.
_NEVER_SKIPS = 128
_FUNCTIONS = {"forward": "attention", "query_gradient": "attention dq", "key_gradients": "attention dk, dv"}
# With fewer programs, and at least that many queries for each, the heads that share their keys are split up.
_ENOUGH_PROGRAMS, _WORTH_SPLITTING = 256, 512
# For each of the functions, the rows that a program owns and the rows of the other side that it takes at a
# time, by the bytes in a padded row of a head. All fit into 99 KB of shared memory, the least that GPUs have.
_TILES = {
    128: ((128, 64), (64, 64), (64, 32)),
    256: ((64, 32), (64, 32), (64, 32)),
    512: ((64, 16), (32, 16), (32, 16)),
    1024: ((16, 16), (16, 16), (16, 16)),
}


@lowering(ATTENTION)
def _forward(backend: Backend, node: Node, *inputs: Value | None) -> Sequence[Value]:
    kernels = _Kernels(node, *inputs)
    layout = result_view(node.outputs[0].type, like=kernels.views["v"])
    return kernels.call("forward", {}, [], {"result": layout}, [node.outputs[1].type])


@lowering(ATTENTION_GRADIENT)
def _backward(
    backend: Backend, node: Node, g: Value, result: Value, saved: Value, *inputs: Value | None
) -> Sequence[Value]:
    kernels, read = _Kernels(node, *inputs), {"g": view_of(g), "result": view_of(result)}
    written = {"dq": result_view(node.outputs[0].type, like=kernels.views["q"])}
    dq, row_sums = kernels.call("query_gradient", read, [saved], written, [TensorType(FLOAT32, g.shape[:-1])])
    parts, written = kernels.parts, {}
    for name, y in zip("kv", node.outputs[1:], strict=True):
        type_ = y.type if parts == 1 else TensorType(FLOAT32, (*y.shape[:-2], parts, *y.shape[-2:]))
        written[f"d{name}"] = result_view(type_, like=kernels.views[name])
    sums = kernels.call("key_gradients", {"g": read["g"]}, [saved, row_sums], written, [])
    return [dq, *(x if parts == 1 else x.sum(-3).astype(dq.dtype) for x in sums)]


class _Kernels:
    """What the three kernels of one attention have in common."""

    def __init__(self, node: Node, *inputs: Value | None) -> None:
        q, k, v, mask, coarse, fine = [*inputs, None, None, None][:6]
        assert q is not None and k is not None and v is not None
        (*batch, self._queries, size), (self._keys, value_size) = q.shape, v.shape[-2:]
        self._batch, self._shared_heads = tuple(batch), math.prod(k.shape[:-2])
        self.views = {"q": view_of(q), "k": view_of(k), "v": view_of(v)}
        self._mask = None if mask is None else mask.expand((*mask.shape[:-1], self._keys))
        self._draws = [] if coarse is None or fine is None else [coarse, fine]
        self._skips = mask is not None and max(self._queries, self._keys) > _NEVER_SKIPS
        self._row_bytes = padded_size(max(size, value_size), 64) * q.dtype.itemsize
        self.parts = self._count_parts(group := math.prod(batch) // self._shared_heads)
        self._constants: dict[str, float | str] = {
            "QUERIES": self._queries,
            "KEYS": self._keys,
            "SIZE": size,
            "PADDED_SIZE": padded_size(size),
            "VALUE_SIZE": value_size,
            "PADDED_VALUE_SIZE": padded_size(value_size),
            "GROUP": group,
            "PARTS": self.parts,
            "SCALE": float(node.attrs["scale"]),
            "LOG2_E": math.log2(math.e),
            "PRECISION": dot_precision(),
            "ZERO_NAN_ROWS": bool(node.attrs["zero_nan_rows"]),
            "MASKED": mask is not None,
            "MASK_HAS_ROWS": mask is not None and math.prod(mask.shape[-2:-1]) > 1,
            "SKIPS": self._skips,
            "DROPS": fine is not None,
            "PERIOD": 1 if fine is None else fine.size // self._keys,
            "THRESHOLD": int(node.attrs.get("threshold", 0)),
            "KEEP_SCALE": float(node.attrs.get("keep_scale", 1)),
        }

    def _count_parts(self, group: int) -> int:
        """The number of partial sums in the gradients of shared keys and values."""
        programs = self._shared_heads * count_blocks(self._keys, _TILES[self._row_bytes][-1][0])
        most = max(
            min(count_blocks(_ENOUGH_PROGRAMS, programs), group * self._queries // _WORTH_SPLITTING), 1
        )
        return max(parts for parts in range(1, most + 1) if group % parts == 0)

    def call(
        self,
        function: str,
        read: Mapping[str, View],
        dense: Sequence[Value],
        written: Mapping[str, View],
        dense_types: Sequence[TensorType],
    ) -> list[Value]:
        """The function's parameters are the common ones, and then these in order."""
        owns_keys = function == "key_gradients"
        heads = self._shared_heads * self.parts if owns_keys else math.prod(self._batch)
        own, other = (self._keys, self._queries) if owns_keys else (self._queries, self._keys)
        block, step = _TILES[self._row_bytes][list(_FUNCTIONS).index(function)]
        if self._constants["MASK_HAS_ROWS"] or self._constants["PERIOD"] != 1:  # their tiles need room too
            block = min(block, 64)
        block, step = min(block, padded_size(own)), min(step, padded_size(other))
        views, tables = {**self.views, **read, **written}, list[Value]()
        if self._mask is not None:
            views["mask"] = broadcast_view(self._mask, (*self._batch, self._queries, self._keys))
            if self._skips:
                tables = _spans(self._mask, other, across_queries=owns_keys)
                views["spans"] = broadcast_view(tables[0], (*self._batch, own, 1))
        functions = "".join(view.function(name) for name, view in views.items())
        unused = "".join(f"{name}_at = None\n" for name in ("mask", "spans") if name not in views)
        source = specialised("attention", unused + functions, **self._constants, BLOCK=block, STEP=step)
        operands = [view.data for view in self.views.values()]
        # A parameter that is not read gets any buffer.
        operands += [operands[0] if self._mask is None else self._mask]
        operands += [*(tables or [operands[0]] * 4), *(self._draws or [operands[0]] * 2)]
        operands += [*(view.data for view in read.values()), *dense]
        inputs = list(dict.fromkeys(operands))
        types = [*(view.data.type for view in written.values()), *dense_types]
        buffers = (*map(inputs.index, operands), *range(len(inputs), len(inputs) + len(types)))
        warps, stages = max(block // 16, 4), 1 if self._row_bytes == max(_TILES) else 2
        launch = Launch(function, buffers, (heads * count_blocks(own, block),), warps, stages)
        outputs = call_kernel(GpuKernel(_FUNCTIONS[function], source, calls=(launch,)), inputs, types)
        return [*map(View.of_result, written.values(), outputs), *outputs[len(written) :]]


def _spans(mask: Value, length: int, *, across_queries: bool) -> list[Value]:
    """The four tables that `spans` reads, as columns with an entry for each query or for each key.

    They are computed once for all the layers that share a mask, and at compile time if it is constant.
    """
    mask = mask.astype(FLOAT32).reshape((1,) * (2 - mask.ndim) + mask.shape)
    matters = ~(mask < mask.max(-1, keepdims=True) - MASKED_OUT)
    axis = -2 if across_queries else -1
    stride = length // mask.shape[axis]  # a single row stands for all queries
    starts = np.arange(0, length, stride, dtype=FLOAT32).reshape((-1, 1) if across_queries else -1)
    return [
        op.Where(flags, constant(distances), 0).max(axis).unsqueeze(-1)
        for flags in (matters, ~mask.equal(0))
        for distances in (length - starts, starts + stride)
    ]
