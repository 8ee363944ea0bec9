"""The segment sum: it adds up rows by id, which is the gradient of an embedding.

ScatterND races on repeated ids and ScatterElements moves one element at a time. So the rows are sorted by id,
equal neighbours are added by small matmuls, and one Gather writes the whole result.
"""

from collections.abc import Iterator

from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import Node, TensorType, Value, emit, full, op
from onward.ir.ops.indexing import iota, padded
from onward.ir.types import FLOAT32, FLOAT64, INT32, INT64

_BLOCK = 16  # rows that one small matmul adds up
_LAST_BLOCK = 128  # up to here one matmul does it all
_ONE_HOT_IDS = 64  # a table this short takes one matmul with the ids' one-hot matrix
_NARROW = 32  # below this width a row is not worth sorting


@lowering("onward.SegmentSum")
def _segment_sum(backend: Backend, node: Node, rows: Value, ids: Value) -> Value:
    count, width = node.outputs[0].shape
    wide = rows.astype(FLOAT64 if rows.dtype == FLOAT64 else FLOAT32)
    if width < _NARROW or not backend.has_cpu_kernels:
        return _by_scatter(wide, ids, count).astype(rows.dtype)
    if count <= _ONE_HOT_IDS:
        return (iota([count, 1]).equal(ids).astype(wide.dtype) @ wide).astype(rows.dtype)
    return _by_sorting(wide, ids, count).astype(rows.dtype)


def _by_scatter(rows: Value, ids: Value, count: int) -> Value:
    zeros = full(TensorType(rows.dtype, (count, rows.shape[1])), 0)
    return op.ScatterElements(zeros, ids.unsqueeze(1).expand(rows.shape), rows, reduction="add")


def _by_sorting(rows: Value, ids: Value, count: int) -> Value:
    ids, order = emit("TopK", [ids.astype(INT32), [ids.size]], {"largest": 0}, outputs=2)
    all_ids, all_sums = zip(*_partial_sums(rows.take(order), ids, count), strict=True)
    candidates = op.Concat(full(TensorType(rows.dtype, (1, rows.shape[1])), 0), *all_sums, axis=0)
    owners = op.Concat(*all_ids, axis=0)
    # The last candidate of an id holds its whole sum; an id with none keeps the row of zeros.
    absent = full(TensorType(INT64, (count + 1,)), 0)
    last = op.ScatterElements(absent, owners, iota(owners.shape, first=1), reduction="max")
    return candidates.take(last.slice(0, 0, count))


def _partial_sums(rows: Value, ids: Value, spare_id: int) -> Iterator[tuple[Value, Value]]:
    """Multi-level segment sum over sorted ids: within each block, then again over the blocks' end rows."""
    width = rows.shape[1]
    while True:
        block = ids.size if ids.size <= _LAST_BLOCK else _BLOCK
        filling = {0: (0, -ids.size % block)}
        rows, ids = padded(rows, filling), padded(ids, filling, spare_id)
        blocks = ids.size // block
        same = ids.reshape([blocks, block, 1]).equal(ids.reshape([blocks, 1, block]))
        sums = same.astype(rows.dtype) @ rows.reshape([blocks, block, width])
        yield ids, sums.reshape(rows.shape)
        if blocks == 1:
            return
        ends = ids.reshape([blocks, block]).take([0, block - 1], axis=1)
        # A block of one id has the same sum at both ends, which must count once.
        repeats = ends.equal(ends.slice(1, 0, 1)) & iota([2]).equal(1)
        rows = sums.take([0, block - 1], axis=1).masked(~repeats.unsqueeze(2)).reshape([2 * blocks, width])
        ids = ends.reshape([2 * blocks])
