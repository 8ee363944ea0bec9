"""Makes a kernel's source from one of the C headers and the macros that it expects."""

from collections.abc import Sequence

from onward.backends.cpu.machine import Machine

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
