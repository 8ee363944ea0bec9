"""Memory that sessions are bound to."""

from typing import Any, ClassVar, Protocol

import numpy as np

from onward.ir import Array, TensorType, type_of

ALIGNMENT = 64


class Mirror(Protocol):
    """A variable's memory on a GPU. `ahead` says that a step has written it since the last download."""

    address: int
    ahead: bool

    def upload(self, host: Array) -> None: ...
    def download(self, host: Array) -> None: ...


class Variable:
    """One tensor at a fixed address. Sessions read it and update it in place."""

    any_mirrored: ClassVar[bool] = False  # spares the programs of a process without a GPU all checks

    def __init__(self, type_: TensorType, host: Array | None = None) -> None:
        self.type = type_
        self.host = _aligned_zeros(type_) if host is None else host
        self.mirror: Mirror | None = None

    @classmethod
    def holding(cls, array: Array) -> "Variable":
        variable = cls(type_of(array))
        variable.write(array)
        return variable

    @classmethod
    def viewing(cls, array: Array) -> "Variable":
        """Read-only, and without a copy if `array` is contiguous and aligned."""
        host = np.require(np.asarray(array), requirements=["C", "A"]).view()
        host.flags.writeable = False
        return cls(type_of(host), host)

    @property
    def is_view(self) -> bool:
        return not self.host.flags.writeable

    def read(self) -> Array:
        return self.pull().copy()

    def write(self, array: Array | float) -> None:
        self.host[...] = array
        self.push()

    def pull(self) -> Array:
        """The host's memory, brought up to date."""
        if self.mirror is not None and self.mirror.ahead:
            self.mirror.download(self.host)
        return self.host

    def push(self) -> None:
        """To be called when the host's memory has changed."""
        if self.mirror is not None:
            self.mirror.upload(self.host)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Variable.viewing, (self.host,)) if self.is_view else (Variable.holding, (self.read(),))

    def __deepcopy__(self, memo: dict[int, object]) -> "Variable":
        return self if self.is_view else Variable.holding(self.pull())


def _aligned_zeros(type_: TensorType) -> Array:
    size = int(np.prod(type_.shape)) * type_.dtype.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(type_.dtype).reshape(type_.shape)
