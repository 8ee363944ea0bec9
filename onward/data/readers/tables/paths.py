"""A column that names an image file in each row."""

import os
from pathlib import Path, PurePosixPath

from onward.data.readers.files import IMAGE_SUFFIXES, listed
from onward.data.readers.tables.cells import as_strings
from onward.data.readers.tables.table import Chunk
from onward.errors import DataError

_USUAL_FOLDERS = ("", "images", "imgs", "img", "train", "test")


def is_image_path(cell: str) -> bool:
    return PurePosixPath(cell.strip()).suffix.lower() in IMAGE_SUFFIXES


def image_paths(chunk: Chunk, column: str, table: Path) -> list[Path]:
    """A path starts at the table's folder, at a usual folder in it, or else at the current one."""
    roots = [*(table.parent / name for name in (*_USUAL_FOLDERS, table.stem)), Path()]
    paths = []
    for row, cell in enumerate(as_strings(chunk.columns[column]).to_pylist()):
        name = cell.strip().replace("\\", "/")
        found = next((root / name for root in roots if os.path.isfile(root / name)), None)  # noqa: PTH113
        if found is None:
            held = f"names {listed([name])}, and there is no such file" if name else "is empty"
            raise DataError(f"{chunk.place(row, column)} {held}. Give a path from the table's folder.")
        paths.append(found)
    return paths
