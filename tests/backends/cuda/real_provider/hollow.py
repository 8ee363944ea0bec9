"""Python's side of hollow.c, for a process that has it as its CUDA."""

import ctypes
import gc
import sys
from types import SimpleNamespace

import pytest

from onward.backends.cuda import probe
from tests.backends.cuda.stand_in.runtime import Error, Runtime

cudart, _ = ctypes.CDLL("libcudart.so.13"), ctypes.CDLL("libcudnn.so.9")


def number(name):
    return ctypes.c_long.in_dll(cudart, name)


class HollowRuntime(Runtime):
    """The real cuda-bindings holds a CUDA runtime of its own, which wants a real driver."""

    def cudaStreamIsCapturing(self, stream):
        status = ctypes.c_int()
        return Error(cudart.cudaStreamIsCapturing(None, ctypes.byref(status))), status.value

    def cudaStreamEndCapture(self, stream):
        return cudart.cudaStreamEndCapture(None, ctypes.byref(ctypes.c_void_p())), None


sys.modules["cuda.bindings"] = SimpleNamespace(runtime=HollowRuntime())


@pytest.fixture(autouse=True)
def fresh_gpu(monkeypatch):
    monkeypatch.setattr(probe, "_is_installed", {"onnxruntime-gpu", "cuda-bindings"}.__contains__)
    monkeypatch.setattr(probe, "_missing_libraries", list)
    probe._trial_error.cache_clear()
    gc.collect()
    for name in ("pinned_bytes", "replays", "lacks_code", "spoils_capture", "observer", "workspace_bytes"):
        number(name).value = 0
