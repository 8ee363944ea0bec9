"""Builds and loads launcher.c, and hands it the functions of the driver and of cuDNN."""

import ctypes
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward.backends.backend import BackendUnavailable
from onward.backends.compiling.c_compiler import find_c_compiler
from onward.backends.compiling.cache import compiled
from onward.backends.cuda.probe import PROVIDER
from onward.ir import Array

SOURCES = Path(__file__).with_name("c")
_FAILED_LAUNCH = "a kernel does not start: "
_Find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


class Step(NamedTuple):
    """One call of a node: a function of launcher.c, the struct that it gets, and where its buffers are."""

    function: str
    state: Array
    places: tuple[int, ...] = ()


class Library:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise BackendUnavailable("it runs on Linux only")
        job = find_c_compiler().library((SOURCES / "launcher.c").read_text(), SOURCES)
        (self.path,) = compiled({"launcher": job}).values()
        try:
            self._loaded, libraries = ctypes.CDLL(str(self.path)), _nvidia_libraries()
        except OSError as error:
            raise BackendUnavailable(f"a library does not load: {error}") from None

        def find(name: bytes) -> int | None:
            return next(filter(None, (_address(each, name.decode()) for each in libraries)), None)

        self._provider = PROVIDER.encode()  # the library keeps its address
        self.call("set_up", self._provider, _Find(find), failure="the driver or cuDNN lacks a function")
        self.cudnn_version: int = self._loaded.cudnn_version()

    def call(self, name: str, *arguments: object, failure: str) -> None:
        """Arrays are passed by their address."""
        function = getattr(self._loaded, name)
        function.restype = ctypes.c_char_p
        if message := function(*(x.ctypes if isinstance(x, np.ndarray) else x for x in arguments)):
            raise BackendUnavailable(f"{failure}: {message.decode()}")

    def fields(self, step: Step) -> tuple[int, ...]:
        """A `Step` of launcher.c."""
        return _address(self._loaded, step.function), step.state.ctypes.data, len(step.places), *step.places


@cache
def load_library() -> Library:
    return Library()


def struct(fields: Iterable[int]) -> Array:
    """Every field of the library's structs has 64 bits."""
    return np.fromiter(fields, np.int64)


def as_failed_launch(error: Exception) -> BackendUnavailable | None:
    _, found, reason = str(error).partition(_FAILED_LAUNCH)
    return BackendUnavailable(found + reason.strip()) if found else None


def _nvidia_libraries() -> list[ctypes.CDLL]:
    """Those in wheels are on no search path. Once they are loaded, cuDNN finds the other two by name."""
    for name in ("cublasLt", "nvrtc", "cudnn"):
        with suppress(ImportError, OSError, RuntimeError):
            from cuda import pathfinder

            pathfinder.load_nvidia_dynamic_lib(name)
    return [ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libcudnn.so.9")]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0
