"""Declares flags as the fields of dataclasses, and parses their values."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from typing import Any

import typer


def flag(panel: str | None, text: str, *names: str, **options: Any) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, **{"show_default": False, "metavar": " ", **options}
    )


def out_flag(text: str, metavar: str = "FILE", panel: str | None = None) -> Any:
    return flag(panel, text, "--out", "-o", metavar=metavar)


def number(text: str | float) -> float:
    """Parses a number, or a fraction such as 1/255."""
    top, slash, bottom = str(text).partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not abs(value) < 1e38:
        raise typer.BadParameter(f"{text!r} is not a finite number.")
    return value


def whole(least: int, most: int = 2**31 - 1) -> dict[str, Any]:
    """The options of a flag that takes an integer. typer's own ranges clutter the help."""

    def parse(text: str | int) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise typer.BadParameter(f"{text!r} is not a whole number from {least} to {most:,}.")

    return {"parser": parse, "metavar": "N"}


class Numbers(tuple[float, ...]):
    """A comma-separated list. For a plain tuple, typer would expect several arguments."""

    @classmethod
    def parse(cls, text: str, *, positive: bool = False) -> "Numbers":
        values = cls(number(item) for item in text.replace(",", " ").split() or [text])
        if positive and min(values) <= 0:
            raise typer.BadParameter(f"{text!r} must be above 0.")
        return values


REAL: dict[str, Any] = {"parser": number, "metavar": "X"}
REALS: dict[str, Any] = {"parser": Numbers.parse, "metavar": "X,..."}
POSITIVE_REALS: dict[str, Any] = {"parser": partial(Numbers.parse, positive=True), "metavar": "X,..."}
COUNT = whole(1)


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command that takes nested dataclasses in a function with one parameter for each flag."""

    def flags_of(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
        for p in inspect.signature(function).parameters.values():
            yield from flags_of(p.annotation) if _is_group(p) else [p.replace(kind=p.KEYWORD_ONLY)]

    def call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        return function(
            **{p.name: call(p.annotation, values) if _is_group(p) else values[p.name] for p in parameters}
        )

    @wraps(command)
    def flat(**values: Any) -> None:
        call(command, values)

    flags = list(flags_of(command))
    flat.__annotations__ = {p.name: p.annotation for p in flags}
    vars(flat)["__signature__"] = inspect.Signature(flags)
    return flat


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)


def given(options: Any) -> dict[str, Any]:
    """The fields of a dataclass of options that the user has set."""
    values = ((field, getattr(options, field.name)) for field in fields(options))
    return {field.name: value for field, value in values if value not in (field.default, [])}
