"""Finds the C compiler, and describes a shared library as a job for the cache."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from onward.backends.backend import BackendUnavailable
from onward.backends.compiling.cache import Job

SHARED_HEADERS = Path(__file__).parent / "c"
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-pipe")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    # Its predefined macros, which give its version and each feature of the processor that it will use.
    macros: str

    def defines(self, name: str) -> bool:
        return f"#define {name} " in self.macros

    def library(self, source: str, headers: Path, flags: Sequence[str] = ()) -> Job:
        """`source` names its headers relative to `headers` or to SHARED_HEADERS."""

        def compile_(path: Path, out: Path) -> None:
            # Given its source on stdin, the compiler would prefer headers in the working directory to ours.
            folders = f"-I{headers}", f"-I{SHARED_HEADERS}"
            _run([*self.command, str(path), "-shared", *flags, *folders, "-lm", "-o", str(out)])

        settings = [*self.command, *flags, self.macros, included_by(source, headers)]
        return Job(source, settings, (".c", ".so"), compile_)


def find_c_compiler(flags: tuple[str, ...] = ()) -> Compiler:
    """The variable CC names it, and ONWARD_CFLAGS adds flags."""
    return _probe(os.environ.get("CC") or "cc", flags, os.environ.get("ONWARD_CFLAGS", ""))


def included_by(source: str, headers: Path) -> str:
    """The text of all our headers that `source` includes."""
    return "".join(_header(name, headers) for name in re.findall(r'#include "([\w/]+\.h)"', source))


@cache
def _header(name: str, headers: Path) -> str:
    text = next((path.read_text() for path in (headers / name, SHARED_HEADERS / name) if path.exists()), "")
    return text + included_by(text, headers)


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendUnavailable(f"{command[0]} does not start: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BackendUnavailable(f"{Path(command[0]).name} failed: {reason.strip()}")
    return done.stdout


@cache
def _probe(name: str, backend_flags: tuple[str, ...], user_flags: str) -> Compiler:
    try:
        program, *own_flags = shlex.split(name)
        flags = [*own_flags, *_FLAGS, *backend_flags, *shlex.split(user_flags)]
    except ValueError:
        raise BackendUnavailable("the variable CC or ONWARD_CFLAGS is not a command line") from None
    if (path := shutil.which(program)) is None:
        raise BackendUnavailable(f"there is no C compiler called {program}")
    macros = _run([path, *flags, "-dM", "-E", "-x", "c", "-"])
    return Compiler((path, *flags), "\n".join(sorted(macros.splitlines())) + "\n")
