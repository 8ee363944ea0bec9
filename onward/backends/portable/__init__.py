"""Standard ops on any ONNX Runtime. The other backends fall back to these lowerings."""

from collections.abc import Sequence

from onward._modules import import_all
from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import Node, Value
from onward.passes.lowering import Outputs

import_all(__name__)


class Portable(Backend):
    name = "portable"

    def lower_node(self, node: Node, inputs: Sequence[Value | None]) -> Outputs:
        return lowering.apply(self, node, inputs)


PORTABLE = Portable()
# For files that others run, on any runtime.
STANDARD = Portable(contrib_ops=False)


@lowering("onward.StopGradient", "onward.ScaleGradient")
def _unchanged(backend: Backend, node: Node, x: Value, *_: Value) -> Value:
    return x
