"""What each input of a decoder is for, going by the names that exporters give."""

from collections.abc import Sequence
from typing import Literal

from onward.errors import ModelError
from onward.frontend.imported.interface import Port
from onward.ir import Shape

Role = Literal["ids", "mask", "positions", "cache", "has_cache"]


def is_cache(port: Port) -> bool:
    return "past" in port.name.lower() and "float" in port.dtype and len(port.shape or ()) >= 3


def roles_of(ports: Sequence[Port]) -> dict[Port, Role]:
    roles: dict[Port, Role] = {port: _role(port) for port in ports}
    if len(unknown := [port.name for port, role in roles.items() if role == "ids"]) != 1:
        raise ModelError(
            "A language model takes token ids, and perhaps a mask, positions and a cache. "
            f"This one's other inputs are {', '.join(unknown) or 'none'}."
        )
    return roles


def _role(port: Port) -> Role:
    name = port.name.lower()
    if is_cache(port) or (port.dtype == "bool" and "cache" in name):
        return "cache" if is_cache(port) else "has_cache"
    return "mask" if "mask" in name else "positions" if "position" in name else "ids"


def empty_cache(port: Port, rows: int, head_size: int) -> Shape:
    """The axes that a file leaves open are the batch, the length and a head's size, in that order."""
    sizes = iter((0,) if (port.shape or ())[:1] == (1,) else (rows, 0))
    return tuple(size if isinstance(size, int) else next(sizes, head_size) for size in port.shape or ())
