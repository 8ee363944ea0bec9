"""The lowerings to standard ops. Each gets the backend as its first argument."""

from onward.passes.lowering import Lowerings

lowering = Lowerings()
