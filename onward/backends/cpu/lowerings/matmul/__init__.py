"""Matrix products on the native target."""

from onward.backends.cpu.lowerings.matmul.matmul import lower_matmuls

__all__ = ["lower_matmuls"]
