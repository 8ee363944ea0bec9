"""Fetches published files into the user's cache."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.errors import DataError


@dataclass(frozen=True)
class PublishedFile:
    name: str
    size: int
    sha256: str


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
            except OSError as error:
                failures.append(f"{mirror}: {error}")
            except ValueError:
                failures.append(f"{mirror}: its SHA-256 checksum is not the published one")
        if not (folder / file.name).is_file():
            wanted = [other.name for other in files if not (folder / other.name).is_file()]
            addresses = "\n".join(f"  {mirrors[0]}{name}" for name in wanted)
            raise DataError(
                f"Cannot download {file.name} ({'; '.join(failures)}). If this machine is offline, fetch\n"
                f"{addresses}\nelsewhere, then put the files in {folder} "
                "or name their folder with --data-dir."
            )


def _fetch(url: str, file: PublishedFile, folder: Path) -> None:
    """Pooch writes to a temporary file, and renames it only if the checksum holds."""
    import pooch

    def receive(url: str, output_file: Any, *_: Any, **__: Any) -> None:
        partial = Path(output_file)
        partial.unlink()  # Pooch made it readable by its owner alone, but a team may share the cache.
        pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)(url, output_file, None)
        if (size := partial.stat().st_size) < file.size:
            raise OSError(f"only {size:,} of {file.size:,} bytes arrived")

    print(f"Downloading {file.name} ({file.size / 1e6:.1f} MB)", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    pooch.retrieve(url, file.sha256, file.name, folder, downloader=receive)
