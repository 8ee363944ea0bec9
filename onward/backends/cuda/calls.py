"""What a fused node does on the GPU: a list of Triton launches and library calls, in order on one stream."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from onward.ir import Shape, Window
from onward.ir.ops.kernel import Kernel

# Positions among a node's inputs, followed by its outputs. A temporary is an output that nothing reads.
Buffers = tuple[int, ...]


class Launch(NamedTuple):
    """A `@triton.jit` function of the kernel's source. All of its parameters are pointers."""

    function: str
    buffers: Buffers
    grid: tuple[int, ...]
    warps: int = 4
    stages: int = 2


class Convolution(NamedTuple):
    """A call to cuDNN. All three tensors have one dtype, and lie channels-last whatever shape they have."""

    kind: Literal["forward", "input gradient", "weight gradient"]
    buffers: Buffers  # the images, the weights and the result of the forward pass, or their gradients
    window: Window
    images: Shape  # [batch, channels, ...], as ONNX orders the axes
    weights: Shape  # [filters, channels / groups, ...]


@dataclass(frozen=True, kw_only=True)
class GpuKernel(Kernel):
    """`source` is a Python module of Triton functions, and is empty if no call needs one."""

    ignores_extra_inputs = False  # they would shift the positions of the outputs

    calls: tuple[Launch | Convolution, ...]
