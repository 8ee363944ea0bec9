"""The driver and cuDNN as the real launcher.c calls them. Triton's interpreter and PyTorch do the work."""

import ctypes
import itertools
import re
from functools import partial
from types import SimpleNamespace

import numpy as np

from onward.backends.cuda.calls import GpuKernel, Launch
from onward.backends.cuda.launcher.cubins import Cubin
from onward.backends.cuda.launcher.library import SOURCES
from onward.ir.types import BFLOAT16
from tests.backends.cuda.stand_in.runtime import at

HEADER = (SOURCES / "nvidia.h").read_text()
CONSTANTS = {name: int(number) for name, number in re.findall(r"(\w+) = (\d+),", HEADER)}
_NAMES = {number: name.removeprefix("CUDNN_ATTR_") for name, number in CONSTANTS.items() if "_ATTR_" in name}
_DTYPES = {
    CONSTANTS[f"CUDNN_DATA_{name}"]: dtype
    for name, dtype in {"FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": BFLOAT16}.items()
}
_SHORT_TYPES = ("DATA_TYPE", "CONVOLUTION_MODE", "HEUR_MODE", "NUMERICAL_NOTE")
_ELEMENTS = {CONSTANTS[f"CUDNN_TYPE_{name}"]: np.int32 for name in _SHORT_TYPES}
_ELEMENTS[CONSTANTS["CUDNN_TYPE_FLOAT"]] = np.float32
_ERROR = ctypes.create_string_buffer(b"A_PLANTED_ERROR")
# The time that a launch, a convolution and a pause take on the stand-in's clock.
MILLISECONDS = {"launch": 2, "convolution": 5, "pause": 1000}


def callbacks(implementation):
    """Each function of nvidia.h, calling the method of that name. An exception must not escape from one."""
    found = {}
    for listed in re.findall(r"^    F\((.*?)\) *\\?$", re.sub(r", *\\\n", ",", HEADER), re.MULTILINE):
        _, name, *parameters = (part.strip() for part in listed.split(","))
        types = [ctypes.c_int if re.match(r"int\b|unsigned", part) else ctypes.c_int64 for part in parameters]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *types * (parameters != ["void"]))
        found[name] = prototype(partial(implementation, name))
    return SimpleNamespace(**found)


def attribute_values(type_, count, address):
    return at(address, count, _ELEMENTS.get(type_, np.int64))


def attribute_name(number):
    return re.sub(r"OPERATION_CONVOLUTION_(FORWARD|BWD_DATA|BWD_FILTER)_", "", _NAMES[number])


def _put(address, number):
    at(address, 1, np.int64)[0] = number


class Libraries:
    executes = True
    # The numerical notes of each engine that the heuristics offer, and its workspace.
    engines = (((), 1000),)

    def __init__(self, runtime):
        self.functions = callbacks(self._call)
        self.failing, self.errors, self.calls, self.plans = set(), [], [], []
        self._runtime, self._objects, self._handles = runtime, {}, itertools.count(1)

    def compile_functions(self, functions, capability):
        """An image is only the number of its function."""
        return {
            each: Cubin(b"%d" % self._new(each), each.name, len(each.types) + 2, 32 * each.warps, 1024)
            for each in dict.fromkeys(functions)
        }

    def _new(self, thing):
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _call(self, name, *arguments):
        self.calls.append(name)
        try:
            return 1 if name in self.failing else getattr(self, name, lambda *_: 0)(*arguments) or 0
        except BaseException as error:
            self.errors.append(error)
            return 1

    def cuGetErrorName(self, error, name):
        _put(name, ctypes.addressof(_ERROR))

    def cudnnGetErrorString(self, status):
        return ctypes.addressof(_ERROR)

    def cuModuleLoadData(self, module, image):
        _put(module, int(ctypes.string_at(image)))

    def cuModuleGetFunction(self, function, module, name):
        _put(function, module)

    def cuLaunchKernel(self, handle, x, y, z, threads, _y, _z, shared_bytes, stream, parameters, extra):
        self._runtime.milliseconds += MILLISECONDS["launch"]
        if not self.executes:
            return
        from tests.backends.fused.interpreter import call_kernel

        function = self._objects[handle]
        cells = at(parameters, len(function.types) + 2, np.int64).tolist()
        *pointers, first_scratch, second_scratch = (at(cell, 1, np.int64).item() for cell in cells)
        assert (threads, _y, _z, first_scratch, second_scratch, extra) == (32 * function.warps, 1, 1, 0, 0, 0)
        assert not function.aligned or not any(pointer % 16 for pointer in pointers)
        arrays = [
            at(pointer, int(np.prod(shape)), dtype) if pointer else np.empty(0, dtype)
            for pointer, (dtype, shape) in zip(pointers, function.types, strict=True)
        ]
        launch = Launch(function.name, tuple(range(len(arrays))), (x, y, z))
        call_kernel(GpuKernel(name="", source=function.source, calls=(launch,)), arrays)

    def cuLaunchHostFunc(self, stream, function, argument):
        self._runtime.milliseconds += MILLISECONDS["pause"]

    def cuEventRecord(self, event, stream):
        self._runtime.stamp(event)

    def cudnnBackendCreateDescriptor(self, kind, made):
        _put(made, self._new({}))

    def cudnnBackendDestroyDescriptor(self, descriptor):
        del self._objects[descriptor]

    def cudnnBackendSetAttribute(self, descriptor, name, type_, count, address):
        values = attribute_values(type_, count, address).tolist()
        is_reference = type_ == CONSTANTS["CUDNN_TYPE_BACKEND_DESCRIPTOR"]
        self._objects[descriptor][attribute_name(name)] = self._objects[values[0]] if is_reference else values

    def cudnnBackendGetAttribute(self, descriptor, name, type_, room, count, address):
        own, name = self._objects[descriptor], attribute_name(name)
        values = attribute_values(type_, room, address) if room else []
        if name == "ENGINEHEUR_RESULTS":
            for config, engine in zip(values, self.engines, strict=False):
                self._objects[config] |= {"engine": engine, **own["ENGINEHEUR_OPERATION_GRAPH"]}
            _put(count, len(self.engines))
        elif name == "ENGINECFG_ENGINE":
            self._objects[values[0]] |= own
        elif name == "ENGINE_NUMERICAL_NOTE":
            notes = [CONSTANTS[f"CUDNN_NUMERICAL_NOTE_{note}"] for note in own["engine"][0]]
            values[: len(notes)] = notes
            _put(count, len(notes))
        else:
            values[0] = own["EXECUTION_PLAN_ENGINE_CONFIG"]["engine"][1]

    def cudnnBackendExecute(self, handle, plan, pack):
        self._runtime.milliseconds += MILLISECONDS["convolution"]
        config, pack = self._objects[plan]["EXECUTION_PLAN_ENGINE_CONFIG"], self._objects[pack]
        self.plans.append(config)
        if self.executes:
            at(pack["VARIANT_PACK_WORKSPACE"][0], config["engine"][1])[:] = 0xFF
            addresses = zip(pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True)
            _convolve(config["OPERATIONGRAPH_OPS"], dict(addresses))


def _view(tensor, addresses):
    dtype, sizes = np.dtype(_DTYPES[tensor["TENSOR_DATA_TYPE"][0]]), tensor["TENSOR_DIMENSIONS"]
    address = addresses[tensor["TENSOR_UNIQUE_ID"][0]]
    assert address % tensor["TENSOR_BYTE_ALIGNMENT"][0] == 0
    memory = at(address, int(np.prod(sizes)), dtype)
    return np.ndarray(sizes, dtype, memory, strides=[dtype.itemsize * n for n in tensor["TENSOR_STRIDES"]])


def _convolve(operation, addresses):
    """From the descriptors alone."""
    import torch

    names = [name if name in operation else f"D{name}" for name in "XWY"]
    views = [_view(operation[name], addresses) for name in names]
    x, w, y = (torch.from_numpy(view.astype(np.float32)) for view in views)
    window = {name.removeprefix("CONVOLUTION_"): values for name, values in operation["CONV_DESC"].items()}
    assert (operation["ALPHA"], operation["BETA"], window["SPATIAL_DIMS"]) == ([1], [0], [x.ndim - 2])
    assert (window["CONV_MODE"], window["COMP_TYPE"], window["POST_PADDINGS"]) == (
        [1],
        [0],
        window["PRE_PADDINGS"],
    )
    how = window["FILTER_STRIDES"], window["PRE_PADDINGS"], window["DILATIONS"], x.shape[1] // w.shape[1]
    functions = {"Y": torch.nn.functional, "DY": torch.nn.grad}[names[2]]
    if names[2] == "Y":
        views[2][...] = getattr(functions, f"conv{x.ndim - 2}d")(x, w, None, *how).numpy()
    elif names[0] == "DX":
        views[0][...] = getattr(functions, f"conv{x.ndim - 2}d_input")(x.shape, w, y, *how).numpy()
    else:
        views[1][...] = getattr(functions, f"conv{x.ndim - 2}d_weight")(x, w.shape, y, *how).numpy()
