"""Brings Triton's interpreter closer to a GPU, and makes it strict about addresses."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from onward.ir.types import BFLOAT16

_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
# What the running launch may touch, as sorted addresses of starts and ends, and the order of its programs.
launch = SimpleNamespace(starts=None, ends=None, backwards=False)


def _floats(handle):
    return (
        handle.data.view(BFLOAT16).astype(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data
    )


def _cast(original, builder, source, target):
    """The interpreter holds bfloat16 as integers, and truncates where a GPU rounds to even."""
    if target.scalar == tl.bfloat16:
        return _Handle(_floats(source).astype(np.float32).astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = _Handle(_floats(source), tl.float32)
    return original(builder, source, target)


def _dot(original, builder, a, b, *others):
    """A GPU multiplies 16-bit floats exactly."""
    if a.dtype.scalar in (tl.bfloat16, tl.float16):
        a, b = (_Handle(_floats(x).astype(np.float32), tl.float32) for x in (a, b))
    return original(builder, a, b, *others)


def _check(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
    if launch.starts is not None and addresses.size:
        owners = np.searchsorted(launch.starts, addresses, side="right") - 1
        inside = owners.min() == owners.max() >= 0 and addresses.max() < launch.ends[owners[0]]
        assert inside, "An address lies outside its buffer."


def _load(original, builder, pointers, mask, other, *others):
    """Without `other`, what a mask switches off is undefined. Here it has every bit set."""
    _check(pointers, mask)
    result = original(builder, pointers, mask, other, *others)
    if other is None and not mask.data.all():
        result.data.view(f"u{result.data.itemsize}")[~mask.data.astype(bool)] = 256**result.data.itemsize - 1
    return result


def _store(original, builder, pointers, value, mask, *others):
    _check(pointers, mask)
    return original(builder, pointers, value, mask, *others)


def _start_program(original, builder, *index):
    if launch.backwards:
        index = [size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)]
    original(builder, *index)


def _wrap(name, wrapper):
    original = getattr(_Builder, name)
    setattr(_Builder, name, lambda *arguments: wrapper(original, *arguments))


_wrap("cast_impl", _cast)
_wrap("create_dot", _dot)
_wrap("create_masked_load", _load)
_wrap("create_masked_store", _store)
_wrap("set_grid_idx", _start_program)

_patch_language, _patched = interpreter._patch_lang, set()


def _patch_once(function):
    """The interpreter patches all of the language for each call, which takes most of its time."""
    modules = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
    if modules not in _patched:
        _patched.add(modules)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = _patch_once
_options = interpreter.interpreter_builder.options
interpreter.interpreter_builder.options = dataclasses.replace(_options, sanitize_overflow=False)


class Libdevice:
    """The interpreter cannot call NVIDIA's math library. This gives the correctly rounded results."""

    def __getattr__(self, name):
        return partial(self._call, getattr(torch, "round" if name == "rint" else name))

    @staticmethod
    def _call(function, *operands):
        assert all(x.dtype == tl.float32 for x in operands)
        result = function(*(torch.tensor(x.handle.data, dtype=torch.float64) for x in operands))
        blocks = any(x.type.is_block() for x in operands)
        type_ = tl.block_type(tl.float32, list(result.shape)) if blocks else tl.float32
        return tl.tensor(_Handle(result.float().numpy(), tl.float32), type_)
