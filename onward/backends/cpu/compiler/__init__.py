"""Compiles the kernels of the native target, and hands them to ONNX Runtime."""

from onward.backends.cpu.compiler.loading import NativeProgram, load_library
from onward.backends.cpu.compiler.machine import find_machine

__all__ = ["NativeProgram", "find_machine", "load_library"]
