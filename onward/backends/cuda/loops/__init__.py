"""The GPU's side of loop fusion: its limits, and the renderer that writes the loop IR as Triton."""

from onward.backends.cuda.loops.formulas import TRITON_TYPES, can_compute, op_cost
from onward.backends.cuda.loops.launches import render_kernel
from onward.backends.cuda.loops.tiling import MAX_PARTIAL_SUMS, MAX_ROW, count_parts, row_piece
from onward.passes.fusion.loops import GridLimits, LoopLimits

__all__ = ["LOOP_LIMITS", "render_kernel"]

# Arithmetic is cheap next to memory traffic, so much more is recomputed than on a CPU.
LOOP_LIMITS = LoopLimits(
    dtypes=TRITON_TYPES,
    can_compute=can_compute,
    op_cost=op_cost,
    row_piece=row_piece,
    max_expression_cost=160,
    max_recomputed_cost=48,
    max_unrolled_terms=4,
    max_steps=24,
    max_nest_cost=1024,
    max_nests=32,
    small_size=MAX_PARTIAL_SUMS,
    # A launch has 4 KB for its parameters, and Triton adds two pointers of its own.
    grid=GridLimits(count_parts=count_parts, max_row=MAX_ROW, max_buffers=500),
)
