"""Recognising PyTorch's objects, without importing it."""

from typing import NoReturn

from onward.errors import OnwardError


class PyTorchCallError(OnwardError, TypeError):
    """After a TypeError in `torch_tensor * tensor`, PyTorch lets the right operand answer."""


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
