"""Compiles the kernels of the native target, and hands them to ONNX Runtime."""

from onward.runtime.native.loading import load_library, prepare_session
from onward.runtime.native.machine import find_machine
from onward.runtime.native.toolchain import NativeUnavailable

__all__ = ["NativeUnavailable", "find_machine", "load_library", "prepare_session"]
