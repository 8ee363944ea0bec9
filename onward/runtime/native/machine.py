"""What this processor can do, and what oneDNN does on it."""

import ctypes
import sys
from functools import cache

from onward.ir.native import Kernel, Machine
from onward.runtime.native.loading import library_of
from onward.runtime.native.toolchain import NativeUnavailable, find_compiler, find_onednn


def find_machine(threads: int) -> Machine:
    if sys.platform != "linux":
        raise NativeUnavailable("it runs on Linux only")
    find_onednn()
    compiler = find_compiler()
    if compiler.defines("__AVX512F__"):
        lanes, registers = 16, 32
    elif compiler.defines("__AVX2__"):
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 32 if compiler.defines("__aarch64__") else 16
    return Machine(lanes, registers, threads, compiler.defines("__AVX512BF16__"), ask_onednn)


@cache
def ask_onednn(kernel: Kernel, problem: bytes, threads: int) -> str:
    name = ctypes.create_string_buffer(128)
    library_of(kernel).implementation(problem, threads, name, len(name))
    return name.value.decode()
