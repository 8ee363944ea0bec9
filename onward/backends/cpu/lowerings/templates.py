"""The source of a kernel that is a C template, specialised by macros."""

from collections.abc import Sequence

from onward.backends.cpu.machine import Machine

WORTH_THREADS = 1 << 16  # operations on single elements


def specialised(header: str, machine: Machine, work: int, **macros: int | Sequence[int]) -> str:
    """Every macro is a number or a list of them. LANES is set as well, and THREADS to suit the `work`."""
    macros |= {"LANES": machine.lanes, "THREADS": machine.threads if work >= WORTH_THREADS else 1}
    lines = [f"#define {name} {_initializer(value)}\n" for name, value in macros.items()]
    return f'{"".join(lines)}#include "{header}"\n'


def _initializer(value: int | Sequence[int]) -> str:
    return f"{{{', '.join(map(_initializer, value))}}}" if isinstance(value, Sequence) else f"{value:d}"
