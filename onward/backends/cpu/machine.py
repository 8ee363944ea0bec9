"""The processor that kernels are generated for."""

from collections.abc import Callable
from dataclasses import dataclass, field

from onward.ir.ops.kernel import Kernel


@dataclass(frozen=True)
class Machine:
    """What a generated kernel is tuned for. Its results are right on any other."""

    lanes: int = 8  # floats in a vector register
    registers: int = 16
    threads: int = 1
    bfloat16: bool = False  # whether the processor multiplies it
    # Takes the kernel of onednn.h, a `Problem` and its threads. Gives the name of oneDNN's code for that.
    ask_onednn: Callable[[Kernel, bytes, int], str] | None = field(default=None, repr=False)
