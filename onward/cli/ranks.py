"""Starts several ranks, and prints their errors and warnings once."""

from contextlib import suppress
from contextvars import ContextVar

from onward.errors import OnwardError, printable

# The arguments of this command, with which the workers are started too.
command_line: ContextVar[list[str]] = ContextVar("command_line")


def become_workers(count: int) -> None:
    from onward.runtime.distributed import launch

    launch.become_workers(count, command_line.get())


def show_error(message: str, code: int) -> None:
    """Prints the error once if all ranks have it. If only this rank has it, the others are aborted."""
    from onward.runtime import World, current_world

    world = World()
    with suppress(OnwardError):  # the error may be that there is no MPI
        world = current_world()
    world.report_failure(message, code, lambda text: _say(f"error: {text}"))


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from onward.runtime import current_world

    if current_world().global_rank == 0:
        _say(f"warning: {message}")


def _say(line: str) -> None:
    from onward.training.display import plain_console

    plain_console(stderr=True).print(printable(line))
