"""The native target on a GPU: Triton kernels and cuDNN calls, as custom ops of the CUDA provider."""

from collections.abc import Sequence

from onward.backends.backend import Backend
from onward.backends.cuda import Cuda
from onward.backends.cuda.kernels import lowering
from onward.ir import Node, Value
from onward.passes.lowering import Outputs


class FusedCuda(Cuda):
    name = "native"

    def __str__(self) -> str:
        return f"{self.device} ({self.name})"

    def lower_node(self, node: Node, inputs: Sequence[Value | None]) -> Outputs:
        outputs = lowering.apply(self, node, inputs)
        return super().lower_node(node, inputs) if outputs is None else outputs

    def without_kernels(self) -> Backend:
        return Cuda(device=self.device)
