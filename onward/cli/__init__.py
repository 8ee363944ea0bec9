"""The `onward` command."""

from onward.cli.app import main

__all__ = ["main"]
