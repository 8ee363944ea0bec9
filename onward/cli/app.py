"""Puts the commands together, and turns errors and warnings into one message each."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from onward.cli import ranks
from onward.cli.compile import compile_step
from onward.cli.eval import evaluate
from onward.cli.export import export
from onward.cli.grad import grad
from onward.cli.groups import with_groups
from onward.cli.inspect import inspect
from onward.cli.predict import predict
from onward.cli.train import train
from onward.errors import OnwardError, OnwardWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "inspect": inspect,
    "export": export,
    "grad": grad,
    "compile": compile_step,
}
for name, command in _COMMANDS.items():
    app.command(name, no_args_is_help=True)(with_groups(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onward {version('onward')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train ONNX models. Start with: onward train cnn digits"""


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="onward")
    except Exception as error:
        from onward.runtime.memory import as_out_of_memory

        if explained := as_out_of_memory(error):
            raise explained from None
        raise


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 when done, 2 for the user's mistake, 128 plus its number after a signal, and else 1."""
    ranks.command_line.set(list(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack letters of the user's text
    with warnings.catch_warnings():
        warnings.simplefilter("default", OnwardWarning)
        warnings.showwarning = ranks.show_warning
        try:
            _run(arguments)
        except OnwardError as error:
            ranks.show_error(str(error), 2)
            sys.exit(2)
    sys.exit(0)
