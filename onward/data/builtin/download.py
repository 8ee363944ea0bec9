"""Fetches published files into the user's cache."""

import hashlib
import http.client
import os
import sys
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onward.errors import DataError

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class PublishedFile:
    name: str
    size: int
    sha256: str


class _WrongContentError(Exception):
    """A server answered with something other than the published file."""


def cache_folder() -> Path:
    if chosen := os.environ.get("ONWARD_CACHE"):
        return Path(chosen).expanduser()
    usual = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(usual or Path.home() / ".cache") / "onward"


def download(files: Sequence[PublishedFile], mirrors: Sequence[str], folder: Path) -> None:
    """Fetches the files that ``folder`` lacks, each from the first mirror that has it intact."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"Cannot create {folder}: {error.strerror}. Set ONWARD_CACHE to a folder that you can write to, "
            "or pass --data-dir."
        ) from error
    for file in files:
        failures: list[str] = []
        for mirror in mirrors:
            if (folder / file.name).is_file():
                break
            try:
                _fetch(mirror + file.name, file, folder)
            except (OSError, http.client.HTTPException, _WrongContentError) as error:
                failures.append(f"{mirror}: {getattr(error, 'reason', error)}")
        if not (folder / file.name).is_file():
            wanted = [other.name for other in files if not (folder / other.name).is_file()]
            addresses = "\n".join(f"  {mirrors[0]}{name}" for name in wanted)
            raise DataError(
                f"Cannot download {file.name} ({'; '.join(failures)}). If this machine is offline, fetch\n"
                f"{addresses}\nelsewhere, then put the files in {folder} "
                "or name their folder with --data-dir."
            )


def _fetch(url: str, file: PublishedFile, folder: Path) -> None:
    # Ranks may download at once, so each writes under a name of its own until the checksum holds.
    partial = folder / f"{file.name}.{uuid.uuid4().hex}.part"
    digest, received = hashlib.sha256(), 0
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            partial.open("wb") as output,
            _progress(file) as advance,
        ):
            while received <= file.size and (chunk := response.read(_CHUNK_BYTES)):
                output.write(chunk)
                digest.update(chunk)
                received += len(chunk)
                advance(len(chunk))
        if received < file.size:
            raise _WrongContentError(f"only {received:,} of {file.size:,} bytes arrived")
        if digest.hexdigest() != file.sha256:
            raise _WrongContentError("its SHA-256 checksum is not the published one")
        partial.replace(folder / file.name)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _progress(file: PublishedFile) -> Iterator[Callable[[int], None]]:
    """A live bar on a terminal, and one plain line elsewhere."""
    if not sys.stderr.isatty():
        print(f"Downloading {file.name} ({file.size / 1e6:.1f} MB)", file=sys.stderr)
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    name = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(name, *columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(file.name, total=file.size)
        yield lambda count: bar.advance(task, count)
