"""What a backend tells the loop fusion about itself."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from onward.ir import DType, Node
from onward.passes.fusion.loops.expressions import Step


@dataclass(frozen=True, kw_only=True)
class GridLimits:
    """For a backend whose kernel is one launch of many programs, which cannot wait for each other or fail."""

    count_parts: Callable[[Step], int]  # of a reduction across rows
    max_row: int  # the longest row of a nest that reduces both along its rows and across them
    max_buffers: int  # in a kernel


@dataclass(frozen=True, kw_only=True)
class LoopLimits:
    """What a backend's loops can compute, and how much may be fused. Costs are roughly in additions."""

    # The dtypes that loops load and store. 16-bit floats are cast to float32 for any arithmetic.
    dtypes: Container[DType]
    # Whether a node over those dtypes is an element-wise op that the renderer knows. It must know
    # CHECKED_INDEX, and Add, Max and Min in float32, which the fusion itself introduces.
    can_compute: Callable[[Node], bool]
    op_cost: Callable[[str], int]
    # Takes the number of rows and their length. Returns a divisor of the length, above 1: rows are reduced
    # in pieces of that size, and the partial results in a further step.
    row_piece: Callable[[int, int], int]

    max_expression_cost: int  # a costlier value is stored, not inlined into its reader
    max_recomputed_cost: int  # a costlier value is stored if it has several readers
    max_unrolled_terms: int  # a reduction over so few terms becomes an element-wise expression

    max_steps: int  # in a nest
    max_nest_cost: int
    max_nests: int  # in a kernel
    small_size: int  # up to this many elements, calling a kernel costs about as much as its work
    grid: GridLimits | None = None
