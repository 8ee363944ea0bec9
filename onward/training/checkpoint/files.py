"""Checkpoints on disk. Each is a numbered folder that is created atomically, by a rename."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from onward.errors import OnwardError, warn
from onward.ir import Array

# Version 1 stored every frozen weight, and had no `sources`.
FORMAT_VERSION = 2
_MANIFEST = "checkpoint.json"
_PARTIAL = ".partial"
_PART_NAME = re.compile(r"[a-z0-9]+")
_CORRUPTION_ERRORS = (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError)


# The open safetensors file of each part. Tensors are read one at a time, to save memory.
Files = dict[str, Any]


class Checkpoints:
    """Keeps the newest checkpoint and the good one before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_good: Path | None = None

    def numbered(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self._folder.glob("*") if path.name.isascii() and path.name.isdigit())
        return sorted(found, key=lambda path: int(path.name))

    def save(self, facts: dict[str, Any], parts: Mapping[str, dict[str, Array]]) -> None:
        """`facts` is JSON. Each of `parts` becomes a safetensors file."""
        earlier = self.numbered()
        partial = self._folder / _PARTIAL
        final = self._folder / f"{int(earlier[-1].name) + 1 if earlier else 1:06}"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _write(facts, parts, partial)
            partial.rename(final)
            _sync(self._folder)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OnwardError(
                f"Cannot write a checkpoint into {self._folder}: {_reason(error)}. The earlier ones are "
                "intact. Make room or fix the permissions, then resume the run."
            ) from None
        for path in earlier:
            if path != self._last_good:
                self._discard(path)
        self._last_good = final

    def load(self) -> tuple[dict[str, Any], Files] | None:
        """The facts and the parts of the newest that is intact, or None if there has never been one."""
        faults: list[str] = []
        for path in reversed(self.numbered()):
            try:
                checkpoint = _read(path)
            except _CORRUPTION_ERRORS as error:
                faults.append(f"The checkpoint {path} is damaged ({_reason(error)}).")
                continue
            if faults:
                warn(f"{' '.join(faults)} Resuming from {path}.")
            self._last_good = path
            return checkpoint
        if faults:
            raise OnwardError(f"{' '.join(faults)} None is left to resume from. Start in another folder.")
        return None

    def facts(self) -> dict[str, Any] | None:
        """The newest manifest that can be read. Corrupt ones are skipped here, and reported by `load`."""
        for path in reversed(self.numbered()):
            with suppress(*_CORRUPTION_ERRORS):
                return _read_manifest(path)
        return None

    def _discard(self, path: Path) -> None:
        """Renames it first, so that no half of a checkpoint is ever found under a number."""
        partial = self._folder / _PARTIAL
        if path.is_dir() and not partial.exists():
            shutil.rmtree(path.rename(partial), ignore_errors=True)


def _write(facts: dict[str, Any], parts: Mapping[str, dict[str, Array]], folder: Path) -> None:
    paths = {part: folder / f"{part}.safetensors" for part in parts}
    for part, path in paths.items():
        save_file(parts[part], path)
        _sync(path)
    files = {part: _file_digest(path) for part, path in paths.items()}
    fields = {"version": FORMAT_VERSION, **facts, "files": files}
    (folder / _MANIFEST).write_text(json.dumps(fields | {"sha256": _digest(fields)}, indent=1), "utf-8")
    for path in paths.values():
        shutil.copymode(folder / _MANIFEST, path)  # safetensors makes files that only their owner can read
    _sync(folder / _MANIFEST)
    _sync(folder)


def _read_manifest(folder: Path) -> dict[str, Any]:
    fields = json.loads((folder / _MANIFEST).read_bytes())
    if fields["version"] > FORMAT_VERSION:
        raise OnwardError(
            f"The checkpoint {folder} has format {fields['version']}, and this Onward reads format "
            f"{FORMAT_VERSION}. Upgrade Onward."
        )
    if fields.pop("sha256") != _digest(fields):
        raise ValueError(f"{_MANIFEST} has changed")
    return dict(fields)


def _read(folder: Path) -> tuple[dict[str, Any], Files]:
    fields, parts = _read_manifest(folder), {}
    for part, digest in dict(fields.pop("files")).items():
        path = folder / f"{part}.safetensors"
        if not _PART_NAME.fullmatch(part) or _file_digest(path) != digest:
            raise ValueError(f"{path.name} has changed")
        parts[part] = safe_open(path, "numpy")
    return fields, parts


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{Path(error.filename or 'a file').name} is missing"
    if isinstance(error, json.JSONDecodeError | UnicodeError | KeyError | TypeError | RecursionError):
        return f"{_MANIFEST} cannot be read"
    return str(getattr(error, "strerror", None) or error)
