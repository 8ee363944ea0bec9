"""Unpacks quantised weights. A matmul that reads the result takes the packed blocks in its place."""

from dataclasses import dataclass

from onward.backends.cpu.lowerings.calls import MAX_ELEMENTS, arguments, source_of
from onward.backends.cpu.lowerings.registry import lowering
from onward.backends.cpu.machine import Machine
from onward.ir import Node, TensorType, Value, full
from onward.ir.ops.indexing import resized
from onward.ir.ops.kernel import Kernel, call_kernel, kernel_of
from onward.ir.ops.packed import UNPACK, unpack_blocks
from onward.ir.types import FLOAT32


@dataclass(frozen=True, kw_only=True)
class _Unpacking(Kernel):
    macros: str


@dataclass(frozen=True)
class Quantized:
    """What quantized.h needs to read a matrix."""

    macros: str
    codes: Value
    scales_and_zero_points: tuple[Value, ...]


def quantized_form(matrix: Value) -> Quantized | None:
    if matrix.node is None or not isinstance(kernel := kernel_of(matrix.node), _Unpacking):
        return None
    _, codes, *rest = matrix.node.operands
    return Quantized(kernel.macros, codes, tuple(rest))


@lowering(UNPACK)
def _unpack(
    machine: Machine, node: Node, codes: Value, scales: Value, zeros: Value | None = None
) -> Value | None:
    bits, group, (rows, groups) = node.attrs["bits"], node.attrs["block_size"], scales.shape
    padded = TensorType(FLOAT32, (rows, groups * group))
    if scales.dtype != FLOAT32 or group % machine.lanes or not 0 < scales.size * group < MAX_ELEMENTS:
        return None
    if zeros is not None and not zeros.is_float:
        one, zero = (full(TensorType(FLOAT32, (rows, 1)), number) for number in (1, 0))
        size = zeros.shape[1] * 8 // bits
        zeros = unpack_blocks(zeros.unsqueeze(1), one, zero, bits=bits, block_size=size, columns=groups)
    macros = f"#define BITS {bits}\n#define GROUP {group}\n#define HAS_ZERO_POINTS {zeros is not None:d}\n"
    kernel = _Unpacking("unpack", source_of("ops/unpack.h", machine, macros), macros=macros)
    inputs = [arguments(scales.size * group), codes, scales, *([] if zeros is None else [zeros])]
    return resized(call_kernel(kernel, inputs, [padded])[0], 1, node.outputs[0].shape[1])
