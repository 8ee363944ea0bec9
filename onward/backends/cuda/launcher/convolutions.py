"""Has cuDNN plan a convolution."""

import math
import os
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.calls import Convolution
from onward.backends.cuda.launcher.library import load_library, struct
from onward.ir import Array, Shape, Value
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32

# In the orders of convolution.h.
_KINDS = ("forward", "input gradient", "weight gradient")
_DTYPES = (FLOAT32, FLOAT16, BFLOAT16)
_MAX_RANK = 5


class Planned(NamedTuple):
    state: Array  # a `Convolution` of convolution.h
    workspace_bytes: int


def allows_tf32() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def plan_convolution(call: Convolution, buffers: Sequence[Value], gpu_index: int, alignment: int) -> Planned:
    """The GPU must be the current one."""
    window, dtype = call.window, buffers[0].dtype
    shapes = call.images, call.weights, (call.images[0], call.weights[0], *window.output)
    what = f"the {call.kind} of a convolution of {dtype}{list(call.images)} with {list(call.weights)}"
    assert [(x.dtype, x.size) for x in buffers] == [(dtype, math.prod(shape)) for shape in shapes], what
    if dtype not in _DTYPES or len(call.images) > _MAX_RANK or window.before != window.after:
        raise BackendUnavailable(f"cuDNN is not used for {what}")
    lifted = (1,) * (window.rank == 1)  # cuDNN needs two spatial axes
    fields = [_KINDS.index(call.kind), _DTYPES.index(dtype), max(alignment, dtype.itemsize), allows_tf32()]
    shapes_2d = [(*shape[:2], *lifted, *shape[2:]) for shape in shapes]
    lists = [numbers for shape in shapes_2d for numbers in (shape, _channels_last_strides(shape))]
    lists += [(0,) * len(lifted) + window.before, lifted + window.strides, lifted + window.dilations]
    padded = (number for numbers in lists for number in (*numbers, *[0] * _MAX_RANK)[:_MAX_RANK])
    return _plan((*fields, len(shapes_2d[0]), *padded), gpu_index, what)


def _channels_last_strides(shape: Shape) -> Shape:
    channels, *spatial = shape[1:]
    outer, *inner = (channels * math.prod(spatial[axis:]) for axis in range(len(spatial) + 1))
    return outer, 1, *inner


@cache
def _plan(problem: tuple[int, ...], gpu_index: int, what: str) -> Planned:
    state = struct([_handle(gpu_index), 0, 0])
    load_library().call("plan_convolution", struct(problem), state, failure=f"cuDNN refuses {what}")
    return Planned(state, int(state[2]))


@cache
def _handle(gpu_index: int) -> int:
    handle = struct([0])
    load_library().call("create_handle", handle, failure="cuDNN does not start")
    return int(handle[0])
