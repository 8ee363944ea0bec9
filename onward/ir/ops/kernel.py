"""What the passes of the native target hand to its runtime: kernels, as C source in a node's attribute."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onward.ir.builder import emit
from onward.ir.types import TensorType
from onward.ir.value import Node, Value

KERNEL = "native.Kernel"


@dataclass(frozen=True)
class Kernel:
    """A C file against `backends/cpu/c/kernel.h`. It holds shapes and numbers, never a model's text."""

    name: str  # for profiles
    source: str = field(repr=False)
    # Pairs of an input and an output that may share their memory.
    in_place: frozenset[tuple[int, int]] = frozenset()
    scratch: int = 0  # in bytes
    onednn: bool = False
    exact: bool = False  # every operation rounds, so no product is fused with a sum


def call_kernel(kernel: Kernel, inputs: Sequence[Value], types: Sequence[TensorType]) -> tuple[Value, ...]:
    return emit(KERNEL, inputs, {"kernel": kernel}, types=types)


def kernel_of(node: Node) -> Kernel | None:
    kernel = node.attrs.get("kernel")
    return kernel if node.op == KERNEL and isinstance(kernel, Kernel) else None
