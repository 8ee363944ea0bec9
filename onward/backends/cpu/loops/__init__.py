"""The CPU's side of loop fusion: its limits, and the renderer that writes the loop IR as C."""

from onward.backends.cpu.loops.codegen import render_kernel
from onward.backends.cpu.loops.formulas import STORAGE, can_compute, op_cost
from onward.passes.fusion.loops import LoopLimits

__all__ = ["LOOP_LIMITS", "render_kernel"]


def _row_piece(rows: int, length: int) -> int:
    """A long row is reduced in pieces, which threads can share and whose sums have less rounding error."""
    if length <= (1 << 12 if rows < 8 else 1 << 16):
        return length
    divisors = [piece for piece in range(2048, 63, -1) if length % piece == 0]
    return max(divisors, key=lambda piece: piece % 16 == 0, default=length)


LOOP_LIMITS = LoopLimits(
    dtypes=STORAGE,
    can_compute=can_compute,
    op_cost=op_cost,
    row_piece=_row_piece,
    max_expression_cost=96,
    max_recomputed_cost=6,
    max_unrolled_terms=4,
    max_steps=12,
    max_nest_cost=192,
    max_nests=10,
    small_size=1 << 13,
)
