"""Models and losses that the user wrote in Python, named as `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward.data import DataInfo
from onward.errors import ModelError, OnwardError
from onward.frontend.nn.module import Module

_MODULE_NAME = "onward_user_model"


def is_python(source: str) -> bool:
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def find_function(source: str) -> Callable[..., Any]:
    """Runs the file that `file.py:name` names, and returns its function or class."""
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise ModelError(f"{path} does not exist. Check the path.")
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as for a script, so that it can import its neighbours
    with _reporting_line(path):
        spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == _MODULE_NAME]
        raise ModelError(
            f"Name a function or class of {path}, as in {path}:{own[0] if own else 'make'}. "
            f"It defines: {', '.join(own) or 'none'}."
        )
    return function


def call_factory(source: str, info: DataInfo | None) -> Module:
    """A factory with a required argument gets the description of the data."""
    factory = find_function(source)
    if isinstance(factory, Module):
        return factory
    required = [
        parameter
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if required and info is None:
        raise OnwardError(f"{source} is sized from the data. Name some with --data.")
    with _reporting_line(Path(source.rpartition(":")[0]).expanduser()):
        model = factory(info) if required else factory()
    if not isinstance(model, Module):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise ModelError(f"{source} returns a {kind}. Return an onward.nn.Module.")
    return model


@contextmanager
def _reporting_line(path: Path) -> Iterator[None]:
    """Turns an exception in the user's file into one message with its line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path.resolve())]
        raise ModelError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
