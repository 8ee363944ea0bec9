"""The data sets that have a name."""

from contextlib import suppress
from pathlib import Path

from onward.data.builtin.archives import MissingFilesError
from onward.data.builtin.catalog import SOURCES
from onward.data.builtin.digits import load_digits
from onward.data.builtin.download import cache_folder, download
from onward.data.dataset import Dataset
from onward.data.request import Request
from onward.errors import DataError

__all__ = ["DATASETS", "load_builtin"]

DATASETS = ("digits", *SOURCES)


def load_builtin(name: str, request: Request) -> Dataset:
    if name == "digits":
        return load_digits()
    source, data_dir = SOURCES[name], request.data_dir
    if data_dir is None:
        folder = cache_folder() / name
        try:
            return source.read(folder, request)
        except MissingFilesError:
            download(source.files, source.mirrors, folder)
    else:
        folder = Path(data_dir).expanduser()
        if not folder.exists():
            raise DataError(
                f"There is no folder {folder}. Correct --data-dir, or omit it to download {name}."
            )
        if (folder / name).is_dir():
            # One folder may hold several sets, as the cache does.
            with suppress(MissingFilesError):
                return source.read(folder / name, request)
    try:
        return source.read(folder, request)
    except MissingFilesError as error:
        names = ", ".join(file.name for file in source.files)
        way_out = "empty that folder" if data_dir is None else "omit --data-dir"
        raise DataError(
            f"{error} Put {names} from {source.mirrors[0]} there, or {way_out} to download {name}."
        ) from error
