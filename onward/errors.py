"""The errors that a user can cause, and the warning that Onward raises."""

import re
import warnings

__all__ = ["DataError", "ModelError", "OnwardError", "OnwardWarning", "ShapeError", "UnsupportedError"]


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


class OnwardError(Exception):
    """A user's mistake. The message names the cause and the way out."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ShapeError(OnwardError):
    """Operands whose shapes or dtypes do not fit together."""


class DataError(OnwardError):
    """Data that cannot be read, or that does not fit the model."""


class OutOfMemoryError(DataError, MemoryError):
    """A batch or a model that is too large for the machine."""


class ModelError(OnwardError):
    """A model file that cannot be read."""


class UnsupportedError(OnwardError):
    """A valid model that Onward cannot compile or differentiate."""


class OnwardWarning(UserWarning):
    """Something that works, but perhaps not as the user meant."""

    def __str__(self) -> str:
        return printable(super().__str__())


def warn(message: str) -> None:
    warnings.warn(message, OnwardWarning, stacklevel=3)
