"""The gradient of an embedding, as sources/embedding.triton computes it: the same bits in every run."""

from onward.backends.backend import Backend
from onward.backends.cuda.calls import GpuKernel, Launch
from onward.backends.cuda.kernels.registry import lowering
from onward.backends.cuda.kernels.sources import count_blocks, padded_size, specialised
from onward.ir import Node, TensorType, Value
from onward.ir.ops.kernel import call_kernel
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64

_MAX_ROWS = 1 << 24  # so that all places of a merge fit into int32
_MAX_WAYS_BITS = 6  # a pass merges up to 64 runs
_TILE = 4096  # the elements that a program takes at a time
_MAX_COLUMNS, _MAX_CHUNK = 256, 64


@lowering("onward.SegmentSum")
def _segment_sum(backend: Backend, node: Node, rows: Value, ids: Value) -> Value | None:
    table, length = node.outputs[0], ids.size
    count, width = table.shape
    columns = min(padded_size(width, 1), _MAX_COLUMNS)
    chunk, across = min(_TILE // columns, _MAX_CHUNK), count_blocks(width, columns)
    fits = 0 < length <= _MAX_ROWS and table.size > 0 and across <= 65535
    if rows.dtype not in (FLOAT32, FLOAT16, BFLOAT16) or not fits:
        return None
    sizes = {"ROWS": length, "COUNT": count, "WIDTH": width, "COLUMNS": columns, "CHUNK": chunk}
    chunks = count_blocks(length, chunk)
    calls = (
        Launch("clear", (2,), (count_blocks(table.size, _TILE),)),
        Launch("sum_continued", (0, 1, 3), (chunks, across)),
        Launch("sum_segments", (0, 1, 3, 2), (length, across)),
    )
    kernel = GpuKernel("SegmentSum", specialised("embedding", **sizes, CLEARED=_TILE), calls=calls)
    types = [table.type, TensorType(FLOAT32, (chunks, width))]
    return call_kernel(kernel, [rows, _sorted_keys(ids.astype(INT64), count)], types)[0]


def _sorted_keys(keys: Value, count: int) -> Value:
    """A merge sort in as few passes as possible, each of which merges equally many runs."""
    bits = max((keys.size - 1).bit_length(), 1)
    ways_bits = count_blocks(bits, count_blocks(bits, _MAX_WAYS_BITS))
    block = 1024 >> ways_bits
    for run_bits in range(0, bits, ways_bits):
        sizes = {"ROWS": keys.size, "COUNT": count, "WAYS": 1 << ways_bits, "BLOCK": block}
        source = specialised("embedding", **sizes, RUN=1 << run_bits, RUN_BITS=run_bits)
        launch = Launch("merge", (0, 1), (count_blocks(keys.size, block),))
        (keys,) = call_kernel(GpuKernel("sort ids", source, calls=(launch,)), [keys], [keys.type])
    return keys
