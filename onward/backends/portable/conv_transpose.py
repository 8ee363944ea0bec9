"""A transposed convolution is a convolution's input gradient, and takes the same fast forms."""

from onward.backends.backend import Backend
from onward.backends.portable.registry import lowering
from onward.ir import Node, Value
from onward.ir.ops.gradients import conv_input_gradient, conv_transpose_window
from onward.ir.ops.indexing import padded
from onward.ir.ops.normalization import per_channel


@lowering("ConvTranspose")
def _conv_transpose(backend: Backend, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    y = node.outputs[0]
    window = conv_transpose_window(node.attrs, x, w, y)
    result = conv_input_gradient(x, w, window, node.attrs["group"])
    result = padded(result, {axis: (0, y.shape[axis] - result.shape[axis]) for axis in range(2, y.ndim)})
    return result if bias is None else result + per_channel(bias, result)
