"""The gradient of an embedding."""

from onward.backends.cpu.lowerings.calls import specialised
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.ir import Node, TensorType, Value
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.types import BFLOAT16, FLOAT32, INT64


@lowering("onward.SegmentSum")
def _segment_sum(machine: Machine, node: Node, rows: Value, ids: Value) -> Value | None:
    count, width = node.outputs[0].shape
    if rows.dtype not in (FLOAT32, BFLOAT16) or min(count, *rows.shape) < 1:
        return None
    work = rows.size + count * width
    source = specialised("ops/segment_sum.h", machine, work, ROWS=rows.shape[0], COUNT=count, WIDTH=width)
    inputs = [rows.astype(FLOAT32), ids.astype(INT64)]
    (sums,) = call_kernel(Kernel("SegmentSum", source), inputs, [TensorType(FLOAT32, (count, width))])
    return sums.astype(rows.dtype)
