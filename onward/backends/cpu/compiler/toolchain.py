"""Finds what the native target needs: a C compiler and oneDNN."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from onward.backends.backend import BackendUnavailable

SOURCES = Path(__file__).parents[1] / "c"
# Nothing here lets the compiler assume finite numbers or reorder a sum.
_FLAGS = (
    *("-std=gnu11", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fvisibility=hidden", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fwrapv", "-Wno-psabi"),
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    # Its predefined macros, which give its version and each feature of the processor that it will use.
    macros: str

    def defines(self, name: str) -> bool:
        return f"#define {name} " in self.macros


@dataclass(frozen=True)
class OneDnn:
    headers: Path
    library: Path


def find_compiler() -> Compiler:
    """The variable CC names it, and ONWARD_CFLAGS adds flags."""
    return _probe(os.environ.get("CC") or "cc", os.environ.get("ONWARD_CFLAGS", ""))


def run_compiler(command: Sequence[str]) -> str:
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
def _probe(name: str, extra_flags: str) -> Compiler:
    try:
        program, *own_flags = shlex.split(name)
        flags = [*own_flags, *_FLAGS, *shlex.split(extra_flags)]
    except ValueError:
        raise BackendUnavailable("the variable CC or ONWARD_CFLAGS is not a command line") from None
    if (path := shutil.which(program)) is None:
        raise BackendUnavailable(f"there is no C compiler called {program}")
    macros = run_compiler([path, *flags, "-dM", "-E", "-x", "c", "-"])
    return Compiler((path, *flags), "\n".join(sorted(macros.splitlines())) + "\n")


@cache
def find_onednn() -> OneDnn:
    """Looks under DNNLROOT, then in the wheels of the extra `native`, then in the system's folders."""
    if (named := os.environ.get("DNNLROOT")) and (found := _installed_under(Path(named))):
        return found
    with suppress(metadata.PackageNotFoundError):
        return OneDnn(
            _in_wheel("onednn-devel-cpu-gomp", "include/dnnl.h").parent,
            _in_wheel("onednn-cpu-gomp", "libdnnl.so.3"),
        )
    for root in (sys.prefix, "/usr/local", "/usr"):
        if found := _installed_under(Path(root)):
            return found
    raise BackendUnavailable("oneDNN is missing (pip install 'onward[native]')")


def _installed_under(root: Path) -> OneDnn | None:
    """Accepts only oneDNN 3 built for OpenMP."""
    config = root / "include/oneapi/dnnl/dnnl_config.h"
    libraries = [*root.glob("lib*/libdnnl.so.3"), *root.glob("lib/*-linux-gnu/libdnnl.so.3")]
    if libraries and config.is_file() and re.search(r"CPU_RUNTIME DNNL_RUNTIME_OMP", config.read_text()):
        return OneDnn(root.absolute() / "include", libraries[0].absolute())
    return None


def _in_wheel(wheel: str, ending: str) -> Path:
    for file in metadata.files(wheel) or ():
        if file.match(ending) and (path := Path(file.locate()).resolve()).is_file():
            return path
    raise metadata.PackageNotFoundError(wheel)
