"""What the kernels that serve all shapes have in common: one source, and their sizes as an input."""

from collections.abc import Sequence

import numpy as np

from onward.backends.cpu.machine import Machine
from onward.ir import Array, Value, constant

# The tables hold 32-bit offsets. Work on a larger tensor stays with the portable lowering.
MOST_ELEMENTS = 2**30
_VECTORS_A_ROW = {16: 2, 32: 4}  # by the number of registers


def arguments(*fields: int | float | Array) -> Value:
    return constant(struct(*fields))


def struct(*fields: int | float | Array) -> Array:
    """A C struct of int32 and float fields (arguments.h). An array goes behind it, and leaves its start."""
    words, tables, end = [], [], len(fields)
    for field in fields:
        if isinstance(field, np.ndarray):
            words.append(end)
            tables.append(field.ravel().astype(np.int32))
            end += field.size
        else:
            words.append(int(np.float32(field).view(np.int32)) if isinstance(field, float) else field)
    return np.concatenate([np.array(words, np.int32), *tables])


def listed(structs: Sequence[Array]) -> Array:
    """A table of structs of any sizes, for `ITEM`."""
    return struct(*structs)


def source_of(header: str, machine: Machine, definitions: str = "") -> str:
    shape = f"#define LANES {machine.lanes}\n#define VECTORS {_VECTORS_A_ROW[machine.registers]}\n"
    return f'{shape}{definitions}#include "{header}"\n'


def panel_width(machine: Machine) -> int:
    """The columns of a tile that is held in registers (tile.h)."""
    return machine.lanes * _VECTORS_A_ROW[machine.registers]


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
