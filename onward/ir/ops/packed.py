"""Matrices that are stored as blocks of 2-, 4- or 8-bit integers, with a scale for each block."""

from onward.ir.builder import emit
from onward.ir.types import TensorType
from onward.ir.value import Value

UNPACK = "onward.UnpackBlocks"


def unpack_blocks(
    packed: Value, scales: Value, zeros: Value | None, *, bits: int, block_size: int, columns: int
) -> Value:
    """The matrix `[rows, columns]` whose elements are `(integer - zero) * scale`, in the dtype of `scales`.

    `packed` is uint8 `[rows, blocks, block_size * bits / 8]`, with the first integer in a byte's low bits.
    The last block may reach beyond `columns`. `scales` is `[rows, blocks]`. `zeros` is like `scales`, or is
    uint8 `[rows, ceil(blocks * bits / 8)]` and packed like the integers. Without it, zero is `2^(bits - 1)`.
    """
    result = TensorType(scales.dtype, (packed.shape[0], columns))
    return emit(UNPACK, [packed, scales, zeros], {"bits": bits, "block_size": block_size}, types=[result])[0]
