"""Imports the jobs, and with them the whole library."""

from onward.cli.jobs import files, inference, training  # noqa: F401
