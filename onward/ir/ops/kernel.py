"""The op that calls a generated kernel. The kernel's source is an attribute of the node."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from onward.ir.builder import emit
from onward.ir.types import TensorType
from onward.ir.value import Node, Value

KERNEL = "native.Kernel"


@dataclass(frozen=True)
class Kernel:
    """Source code in the backend's language. It holds shapes and numbers, never text from a model."""

    # Whether a node may have inputs beyond those that the kernel reads.
    ignores_extra_inputs: ClassVar[bool] = True

    name: str  # for profiles
    source: str = field(repr=False)
    # Pairs of an input and an output that may share their memory.
    in_place: frozenset[tuple[int, int]] = frozenset()
    scratch: int = 0  # in bytes
    onednn: bool = False  # whether it is linked against oneDNN
    exact: bool = False  # whether every operation must round, which rules out fused multiply-adds


def call_kernel(kernel: Kernel, inputs: Sequence[Value], types: Sequence[TensorType]) -> tuple[Value, ...]:
    return emit(KERNEL, inputs, {"kernel": kernel}, types=types)


def kernel_of(node: Node) -> Kernel | None:
    kernel = node.attrs.get("kernel")
    return kernel if node.op == KERNEL and isinstance(kernel, Kernel) else None
