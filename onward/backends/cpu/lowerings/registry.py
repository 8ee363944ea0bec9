"""The lowerings to kernels. Each gets the `Machine`, and returns None to leave a node to the portable one."""

from onward.passes.lowering import Lowerings

lowering = Lowerings()
