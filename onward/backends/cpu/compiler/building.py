"""Compiles C files into shared libraries, once each, in a per-user cache."""

import hashlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from onward.backends.backend import BackendUnavailable
from onward.backends.cpu.compiler.cache_folder import OWN_FILE, is_private, private_folder
from onward.backends.cpu.compiler.toolchain import SOURCES, find_compiler, find_onednn, run_compiler
from onward.runtime.cores import allowed_cores

_KEPT_SECONDS = 30 * 24 * 3600


class Unit(NamedTuple):
    source: str
    onednn: bool = False
    exact: bool = False


class _Job(NamedTuple):
    source: str
    command: list[str]
    library: Path


def build(units: Iterable[Unit]) -> dict[Unit, Path]:
    """The library of each unit. Processes that start together share the work."""
    try:
        folder = private_folder()
        jobs = {unit: _job(unit, folder) for unit in units}
        for job in jobs.values():
            with suppress(OSError):  # it is new, or the folder is read-only
                os.utime(job.library)
        missing = [job for job in jobs.values() if not _is_intact(job.library)]
        missing.sort(key=lambda job: -len(job.source))
        with ThreadPoolExecutor(len(allowed_cores())) as pool:
            # Compile the units that no other process has locked first, then wait for the rest.
            list(pool.map(lambda job: _compile(job, wait=False), missing))
        for job in missing:
            _compile(job, wait=True)
        if missing:
            _evict(folder)
    except (OSError, RuntimeError) as error:
        raise BackendUnavailable(f"the kernel cache cannot be used (ONWARD_KERNEL_CACHE): {error}") from None
    return {unit: job.library for unit, job in jobs.items()}


def _evict(folder: Path) -> None:
    """Deletes long-unused kernels. Other files are kept, since the user may have named any folder."""
    by_key = defaultdict(list)
    for path in folder.iterdir():
        if own := OWN_FILE.fullmatch(path.name):
            by_key[own["key"]].append(path)
    for paths in by_key.values():
        with suppress(OSError):  # another process has deleted them
            if all(path.stat().st_mtime < time.time() - _KEPT_SECONDS for path in paths):
                for path in paths:
                    path.unlink()


def _job(unit: Unit, folder: Path) -> _Job:
    compiler = find_compiler()
    flags = ["-shared", f"-ffp-contract={'off' if unit.exact else 'fast'}"]
    if unit.onednn:
        onednn = find_onednn()
        flags += [f"-I{onednn.headers}", str(onednn.library), "-Xlinker", f"-rpath={onednn.library.parent}"]
    parts = [unit.source, *compiler.command, *flags, compiler.macros, _included_by(unit.source)]
    key = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
    # Given its source on stdin, the compiler would prefer headers in the working directory to ours.
    command = [*compiler.command, str(folder / f"{key}.c"), *flags, f"-I{SOURCES}", "-lm"]
    return _Job(unit.source, command, folder / f"{key}.so")


def _included_by(source: str) -> str:
    """The text of all our headers that `source` includes. Their paths are always relative to SOURCES."""
    return "".join(map(_header, re.findall(r'#include "([\w/]+\.h)"', source)))


@cache
def _header(name: str) -> str:
    path = SOURCES / name
    text = path.read_text() if path.exists() else ""
    return text + _included_by(text)


def _with_checksum(content: bytes, library: Path) -> bytes:
    """Appends a checksum, which the loader ignores. It would crash on a corrupt or renamed library."""
    return content + hashlib.sha256(library.name.encode() + content).digest()


def _is_intact(library: Path) -> bool:
    content = library.read_bytes() if library.exists() and is_private(library) else b""
    return content == _with_checksum(content[: -hashlib.sha256().digest_size], library)


def _compile(job: _Job, *, wait: bool) -> None:
    try:
        with FileLock(job.library.with_suffix(".lock"), timeout=-1 if wait else 0):
            if not _is_intact(job.library):
                _write(job)
    except Timeout:
        return


def _write(job: _Job) -> None:
    partial = job.library.with_suffix(f".{os.getpid()}.partial")
    try:
        job.library.with_suffix(".c").write_text(job.source)
        run_compiler([*job.command, "-o", str(partial)])
        partial.write_bytes(_with_checksum(partial.read_bytes(), job.library))
        partial.chmod(0o700)
        partial.replace(job.library)
    finally:
        partial.unlink(missing_ok=True)
