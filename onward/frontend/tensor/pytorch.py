"""Recognising PyTorch's objects, without importing it."""

from typing import NoReturn

from onward.errors import OnwardError


class PyTorchCallError(OnwardError, TypeError):
    """A TypeError, so that `torch_tensor * tensor` falls back to the tensor's `__rmul__`."""


def refuse_call(function: object) -> NoReturn:
    raise PyTorchCallError(
        f"PyTorch's `{getattr(function, '__name__', function)}` was given one of Onward's tensors, and "
        "cannot be compiled. Use its counterpart in `onward.nn`, `onward.nn.functional` or `onward`, or "
        "a method of the tensor."
    )


def is_from_torch(item: object) -> bool:
    """Whether it is a function of PyTorch's, or an instance of one of its classes."""
    modules = (getattr(owner, "__module__", None) for owner in (item, *type(item).__mro__))
    return any(str(module).partition(".")[0] == "torch" for module in modules)
