"""Packs the sizes and offset tables that a kernel takes as an input, so that one build serves all shapes."""

import numpy as np

from onward.ir import Array, Value, constant

# The tables hold 32-bit offsets. Work on a larger tensor stays with the portable lowering.
MAX_ELEMENTS = 2**30


def arguments(*fields: int | float | Array) -> Value:
    return constant(struct(*fields))


def struct(*fields: int | float | Array) -> Array:
    """A C struct of int32 and float fields (arguments.h). An array is appended; its field is its offset."""
    words, tables, end = [], [], len(fields)
    for field in fields:
        if isinstance(field, np.ndarray):
            words.append(end)
            tables.append(field.ravel().astype(np.int32))
            end += field.size
        else:
            words.append(int(np.float32(field).view(np.int32)) if isinstance(field, float) else field)
    return np.concatenate([np.array(words, np.int32), *tables])


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
