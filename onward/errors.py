"""The errors that a user can cause, and the warning that Onward raises."""

__all__ = ["DataError", "ModelError", "OnwardError", "OnwardWarning", "ShapeError", "UnsupportedError"]


class OnwardError(Exception):
    """A user's mistake. The message names the cause and the way out."""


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
