"""The fused backend's lowerings. Each gets the backend, and returns None to leave a node to standard ops."""

from onward.passes.lowering import Lowerings

lowering = Lowerings()
