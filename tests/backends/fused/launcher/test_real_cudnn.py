"""The real cuDNN plans the launcher's convolutions. From a description of a GPU, it can do so without one."""

import ctypes
import itertools
import json
from ctypes import byref, c_int64, c_void_p

import pytest

from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.launcher.convolutions import plan_convolution
from onward.backends.cuda.launcher.library import load_library, struct
from onward.ir import TensorType, placeholder
from onward.ir.ops.kernel import kernel_of
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cuda.stand_in import launching_into
from tests.backends.cuda.stand_in.libraries import CONSTANTS, callbacks
from tests.backends.fused.launcher.kernels import convolution

pytestmark = pytest.mark.long
DEVICE_DESCRIPTOR, DEVICE_JSON, HEURISTICS_DEVICE, PLAN_DEVICE, TYPE_CHAR = 38, 2702, 204, 407, 24
# The multiprocessors and the kilobytes of shared memory of an A100, an H100 and an RTX 5090.
GPUS = {80: (108, 163), 90: (132, 227), 120: (170, 99)}
PROBLEMS = [
    ((64, 3, 224, 224), (64, 3, 7, 7), {"strides": (2, 2), "pads": (3,) * 4}),
    ((64, 64, 56, 56), (64, 64, 3, 3), {"pads": (1,) * 4}),
    ((64, 256, 56, 56), (512, 256, 1, 1), {"strides": (2, 2)}),
    ((64, 2048, 7, 7), (512, 2048, 1, 1), {}),
    ((16, 728, 19, 19), (728, 1, 3, 3), {"pads": (1,) * 4}),
    ((8, 128, 14, 14), (128, 4, 3, 3), {"pads": (1,) * 4}),
    ((1, 1, 28, 28), (5, 1, 5, 5), {}),
    ((3, 6, 17, 16), (9, 2, 3, 2), {"strides": (3, 2), "dilations": (2, 3), "pads": (2, 1) * 2}),
    ((4, 7, 100), (16, 7, 5), {"pads": (2, 2)}),
    ((2, 8, 9, 16, 16), (16, 4, 3, 3, 3), {"pads": (1,) * 6, "strides": (1, 2, 2)}),
]


def description(capability):
    count, shared = GPUS[capability]
    return {
        **{
            "deviceName": "GPU",
            "deviceVer": 10 * capability,
            "driverVer": 13000,
            "multiProcessorCount": count,
        },
        **{"maxSharedMemoryPerBlock": 48 << 10, "maxSharedMemoryPerBlockOptin": shared << 10, "warpSize": 32},
        **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "l2CacheSize": 40 << 20},
        **{"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "maxCtasPerSM": 32},
        **{
            "regsPerBlock": 65536,
            "maxRegistersPerSM": 65536,
            "maxThreadsPerBlock": 1024,
            "maxThreadsPerSM": 2048,
        },
        **{"smClockRateKHz": 1_700_000, "memClockRateKHz": 2_000_000, "memoryBusWidth": 5120},
        **{
            "totalGlobalMem": 32 << 30,
            "supportCoopLaunch": 1,
            "pciDeviceId": 0,
            "isTccDriver": 0,
            "cudaDeviceId": 0,
        },
    }


class WithoutGpu:
    """Passes each call on, with the description in place of a handle. It executes nothing."""

    def __init__(self, cudnn, capability):
        self._cudnn, self._device = cudnn, c_void_p()
        text = json.dumps(description(capability)).encode() + b"\0"
        assert not cudnn.cudnnBackendCreateDescriptor(DEVICE_DESCRIPTOR, byref(self._device))
        assert not cudnn.cudnnBackendSetAttribute(
            self._device, DEVICE_JSON, TYPE_CHAR, c_int64(len(text)), text
        )
        assert not cudnn.cudnnBackendFinalize(self._device)
        cudnn.cudnnGetErrorString.restype = c_void_p

    def __call__(self, name, *arguments):
        if name in ("cudnnCreate", "cudnnSetStream", "cudnnBackendExecute"):
            return 0
        if name == "cudnnBackendSetAttribute":
            descriptor, attribute = arguments[:2]
            if attribute == CONSTANTS["CUDNN_ATTR_OPERATIONGRAPH_HANDLE"]:
                return 0
            if attribute == CONSTANTS["CUDNN_ATTR_EXECUTION_PLAN_HANDLE"]:
                return self._set_device(descriptor, PLAN_DEVICE)
            if attribute == CONSTANTS["CUDNN_ATTR_ENGINEHEUR_MODE"]:
                self._set_device(descriptor, HEURISTICS_DEVICE)
        return getattr(self._cudnn, name)(*map(c_int64, arguments))

    def _set_device(self, descriptor, attribute):
        type_ = CONSTANTS["CUDNN_TYPE_BACKEND_DESCRIPTOR"]
        return self._cudnn.cudnnBackendSetAttribute(
            c_void_p(descriptor), attribute, type_, c_int64(1), byref(self._device)
        )


@pytest.fixture(params=GPUS)
def _real_cudnn(request):
    pathfinder = pytest.importorskip("cuda.pathfinder", reason="needs the extra `cuda`")
    *_, cudnn = map(pathfinder.load_nvidia_dynamic_lib, ("cublasLt", "nvrtc", "cudnn"))
    with launching_into(callbacks(WithoutGpu(ctypes.CDLL(cudnn.abs_path), request.param))):
        yield


def planned(kind, dtype, images, weights, attrs):
    anything = placeholder(TensorType(dtype, ()))
    (call,) = kernel_of(convolution(kind, anything, anything, images, weights, **attrs).node).calls
    shapes = images, weights, (images[0], weights[0], *call.window.output)
    return plan_convolution(call, [placeholder(TensorType(dtype, shape)) for shape in shapes], 0, 16)


@pytest.mark.usefixtures("_real_cudnn")
@pytest.mark.parametrize(("dtype", "tf32"), [(FLOAT32, "0"), (FLOAT32, "1"), (FLOAT16, "1"), (BFLOAT16, "1")])
def test_each_convolution_gets_a_plan_and_takes_its_pointers(dtype, tf32, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", tf32)
    for kind, problem in itertools.product(("forward", "input gradient", "weight gradient"), PROBLEMS):
        state, workspace_bytes = planned(kind, dtype, *problem)
        assert state[1] and 0 <= workspace_bytes <= 1 << 30, (kind, problem)
        pointers = struct(range(256, 5 * 256, 256))
        load_library().call("convolve", state, pointers, c_int64(4), None, failure="it does not run")


@pytest.mark.usefixtures("_real_cudnn")
def test_it_refuses_channels_that_form_no_groups():
    with pytest.raises(BackendUnavailable, match="cudnnBackendFinalize failed with CUDNN_STATUS_BAD_PARAM"):
        planned("forward", FLOAT16, (1, 5, 8, 8), (4, 2, 3, 3), {})
