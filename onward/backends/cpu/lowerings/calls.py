"""What a call of a C kernel needs: its source, made from a header, and its arguments."""

from collections.abc import Sequence

import numpy as np

from onward.backends.cpu.machine import Machine
from onward.ir import Array, Value, constant

# The tables hold 32-bit offsets. Work on a larger tensor stays with the portable lowering.
MAX_ELEMENTS = 2**30
WORTH_THREADS = 1 << 16  # operations on single elements; less work runs on one thread


def source_of(header: str, machine: Machine, definitions: str = "") -> str:
    """The source of a kernel that serves all shapes, and reads its sizes from `arguments`."""
    shape = f"#define LANES {machine.lanes}\n#define VECTORS {machine.panel_width // machine.lanes}\n"
    return f'{shape}{definitions}#include "{header}"\n'


def specialised(header: str, machine: Machine, work: int, **macros: int | Sequence[int]) -> str:
    """The source for one shape. LANES is defined as well, and THREADS to suit the amount of `work`."""
    macros |= {"LANES": machine.lanes, "THREADS": machine.threads if work >= WORTH_THREADS else 1}
    lines = [f"#define {name} {_initializer(value)}\n" for name, value in macros.items()]
    return f'{"".join(lines)}#include "{header}"\n'


def _initializer(value: int | Sequence[int]) -> str:
    return f"{{{', '.join(map(_initializer, value))}}}" if isinstance(value, Sequence) else f"{value:d}"


def arguments(*fields: int | float | Array) -> Value:
    """The sizes and offset tables that a kernel takes as an input, so that one build serves all shapes."""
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
