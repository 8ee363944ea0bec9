"""Whether there is a GPU to use. ONNX Runtime lists its CUDA provider even where there is none."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from onward.ir import Graph, TensorType, op, placeholder, to_proto
from onward.ir.ort import onnxruntime, open_session, plain_options
from onward.ir.types import FLOAT32

PROVIDER = "CUDAExecutionProvider"
INSTALL = "Install them with `pip install 'onward[cuda]'`."

_CUDA, _FIRST_DRIVER = 13, 580  # what onnxruntime-gpu is built with, and the first driver to run that
_CAPABILITY = (75, 76)  # the driver's attributes for its major and minor number
_MULTIPROCESSORS = 16


class GpuKind(NamedTuple):
    capability: int  # as in `sm_90`
    multiprocessors: int
    driver_version: int


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _ask(function: str, *arguments: int) -> int:
    """The number that a function of the driver gives, or 0 if it fails."""
    answer = ctypes.c_int(0)
    return 0 if getattr(_driver(), function)(ctypes.byref(answer), *arguments) else answer.value


def count_gpus() -> int | None:
    """None without a driver."""
    if (driver := _driver()) is None:
        return None
    return 0 if driver.cuInit(0) else _ask("cuDeviceGetCount")


def kind_of(index: int) -> GpuKind:
    major, minor, count = (
        _ask("cuDeviceGetAttribute", name, index) for name in (*_CAPABILITY, _MULTIPROCESSORS)
    )
    return GpuKind(10 * major + minor, count, _ask("cuDriverGetVersion"))


def what_is_missing() -> list[str]:
    """One or two sentences for each obstacle."""
    missing = []
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        missing.append(
            "The packages `onnxruntime` and `onnxruntime-gpu` are both installed, and overwrite each other's "
            "files. Run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
        )
    elif PROVIDER not in onnxruntime.get_available_providers():
        missing.append("This ONNX Runtime has no CUDA provider. Replace it with `onnxruntime-gpu`.")
    if count_gpus() is None:
        missing.append("No NVIDIA driver is installed.")
    elif not count_gpus():
        missing.append("The NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    elif _driver() and (version := _ask("cuDriverGetVersion")) < _CUDA * 1000:
        missing.append(
            f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but ONNX Runtime "
            f"needs CUDA {_CUDA}. Update the driver to {_FIRST_DRIVER} or later."
        )
    if not _is_installed("cuda-bindings"):
        missing.append(f"CUDA's libraries for Python are missing. {INSTALL}")
    return missing or _missing_libraries()


@cache
def _trial_error(index: int) -> str | None:
    # ORT would log what it also raises, and warn for each session that this provider is not a plug-in.
    onnxruntime.set_default_logger_severity(4)
    x = placeholder(TensorType(FLOAT32, (1,)))
    model = to_proto(Graph({"x": x}, {"y": op.Neg(x)}))
    try:
        session = open_session(model, plain_options(threads=1), [(PROVIDER, {"device_id": str(index)})])
        if PROVIDER not in session.get_providers():  # ORT only logs this
            return "its CUDA provider does not load"
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:  # ORT's exceptions have no base class of their own
        return str(error).rpartition("Status Message: ")[2].strip()
    return None


def why_kernels_fail(index: int) -> list[str]:
    """Tries one kernel, since each wheel holds code for other architectures, and none says for which."""
    if (error := _trial_error(index)) is None:
        return []
    capability = kind_of(index).capability / 10
    return [
        f"onnxruntime-gpu {onnxruntime.__version__} cannot run on cuda:{index}, which has compute capability "
        f"{capability}: {error.rstrip('.')}. The wheel may hold no code for this GPU."
    ]


def _missing_libraries() -> list[str]:
    from cuda import pathfinder

    if tuple(map(int, pathfinder.__version__.split(".")[:2])) < (1, 7):
        return ["This cuda-pathfinder cannot find cuDNN. Run `pip install 'cuda-pathfinder>=1.7'`."]
    try:
        for name in ("cudart", "cublasLt", "cublas", "curand", "cudnn"):
            pathfinder.load_nvidia_dynamic_lib(name)
    except (RuntimeError, OSError):
        return [f"The library {name} cannot be loaded, and others may be missing too. {INSTALL}"]
    return []


def _is_installed(distribution: str) -> bool:
    from importlib import metadata  # slow to import, and most runs never ask

    return next(iter(metadata.distributions(name=distribution)), None) is not None
