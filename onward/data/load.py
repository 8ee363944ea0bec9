"""Chooses the reader for a built-in name, a file or a folder, and loads the data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Protocol, cast

from onward.data.builtin.catalog import DATASETS, load_builtin
from onward.data.dataset import DataInfo, Dataset
from onward.data.readers.arrays import IGNORED_LABEL, Targets
from onward.data.readers.files import IMAGE_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES
from onward.data.readers.npz import load_arrays
from onward.data.request import Form, Request
from onward.data.vocabulary import Vocabulary
from onward.errors import DataError, warn

_FORMS: dict[str, Form] = {
    **dict.fromkeys((".npz", ".npy"), "arrays"),
    **dict.fromkeys((".csv", ".tsv", ".tab", *JSON_SUFFIXES, *PARQUET_SUFFIXES), "table"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
}
_ADVICE = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save the sheet as CSV."),
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z"), "Unpack it first."),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "Pickles are not read; save it with numpy.savez."),
    **dict.fromkeys((".txt", ".dat", ".data"), "If it is a table, end its name in .csv."),
}
_FOR_TABLES = ("text", "drop", "categorical", "fill_missing", "standardize", "decimal")


_FRAME = "DataFrame"  # its name in messages


class Frame(Protocol):
    """A table in memory, as pandas, Polars and Arrow have them."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


class _DefaultTrue(int):
    """Equals True, but is not the object `True`, so that an explicit `augment=True` can be detected."""

    def __repr__(self) -> str:
        return "True"


_BY_DEFAULT = cast(bool, _DefaultTrue(1))


def load_dataset(
    source: str | Path | Frame,
    *,
    data_dir: Path | None = None,
    augment: bool = _BY_DEFAULT,
    vocabulary: Vocabulary | None = None,
    labelled: bool = True,
    like: DataInfo | None = None,
    targets: Targets | None = None,
    ignored: int = IGNORED_LABEL,
    label: str | Path | Sequence[str] = (),
    text: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    fill_missing: bool = False,
    standardize: bool | None = None,
    decimal: str | None = None,
    tokenizer: str | Path | None = None,
    max_length: int | None = None,
    image_size: int | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Loads a built-in data set by name, a file, a folder of images, or a DataFrame.

    A built-in set is read from ``data_dir``, or else downloaded once into the user's cache. ``vocabulary``
    encodes text as a trained model expects. With ``labelled=False`` a file needs no labels, and any that
    it has are not read. ``like`` describes the data that a model was trained on, and ``targets`` says what
    a file's labels are; both overrule the guesses from the file. The label ``ignored`` is no class.
    The arguments from ``label`` on are the command line's flags of the same names.
    """
    if not isinstance(like, DataInfo | None):
        raise DataError(
            f"`like` is a {type(like).__name__}. Give a data set's `info`, or `DataInfo.from_json` of the "
            "entry 'onward.data' in a model's metadata."
        )
    request = Request(
        data_dir=data_dir,
        augment=None if augment is _BY_DEFAULT else bool(augment),
        vocabulary=vocabulary,
        labelled=labelled,
        like=like,
        targets=targets,
        ignored=ignored,
        label=_several(label),
        text=_several(text),
        drop=_several(drop),
        categorical=_several(categorical),
        fill_missing=fill_missing,
        standardize=standardize,
        decimal=decimal,
        tokenizer=tokenizer,
        max_length=max_length,
        image_size=image_size,
        encoding=encoding,
    )
    frame, source = (None, source) if isinstance(source, str | os.PathLike) else (source, _FRAME)
    if frame is not None and not is_frame(frame):
        raise DataError(f"Give a data set's name, a path or a DataFrame, not a {type(frame).__name__}.")
    data, form = read(source, request, frame), form_of(source)
    # `warn_unused` skips these three, since the commands also use them in the loss and to resize batches.
    guesses_labels = labelled and form != "built-in"
    unused = {
        "targets": targets and not guesses_labels,
        "ignored": ignored != IGNORED_LABEL and not guesses_labels,
        "image_size": image_size and (data.info.kind != "image" or data.info.shape[1:] != (image_size,) * 2),
    }
    for name in filter(unused.get, unused):
        warn(f"`{name}` has no effect with {source}.")
    return data


def form_of(source: str | Path) -> Form | None:
    """A folder wins over a built-in name only if it is written as a path, such as ./mnist."""
    if isinstance(source, str) and _builtin_name(source):
        return "built-in"
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112 (a text may be too long for a path)
        return "images"
    return "built-in" if _builtin_name(str(source)) else _FORMS.get(Path(path).suffix.lower())


def name_of(source: str | Path) -> str:
    """Returns the name that the data set will have, without reading it."""
    if (form := form_of(source)) == "built-in":
        return _builtin_name(str(source))
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    return path.resolve().name if form == "images" else path.stem


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns") and hasattr(data, "__arrow_c_stream__")


def read(source: str | Path, request: Request, frame: Frame | None = None) -> Dataset:
    form = form_of(source) if frame is None else "table"
    if form is None:
        raise _unknown(str(source))
    _require_same_form(source, form, request.like)
    data = _read_form(source, form, request, frame)
    like = request.like
    if like and like.kind == "text" and form == "arrays" and data.info.kind == "array":  # token ids
        info = replace(data.info, kind="text", vocabulary=like.vocabulary, tokenizer=like.tokenizer)
        data = replace(data, info=info)
    elif like and "text" in (like.kind, data.info.kind) and like.kind != data.info.kind:
        raise DataError(f"The model was trained on {like.kind} data, and {source} is {data.info.kind} data.")
    if request.augment and form == "arrays" and data.info.kind == "image" and data.train.has_pixels:
        from onward.data.readers.folders import augmented

        data = replace(data, train=augmented(data.train, data.info, request))
    warn_unused(source, form, data, request)
    # A split that was copied from `like` describes other rows.
    info = replace(data.info, split=None)
    return replace(
        data, train=data.train.with_info(info), val=data.val and data.val.with_info(info), info=info
    )


def _read_form(source: str | Path, form: Form, request: Request, frame: Frame | None) -> Dataset:
    # Arrow and Pillow are slow to import, so they are imported only when the data needs them.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if form == "table":
        from onward.data.readers.tables import load_table

        return load_table(path, request, frame)
    if form == "images":
        from onward.data.readers.folders import load_images

        return load_images(path, request)
    if form == "arrays":
        return load_arrays(path, request)
    return load_builtin(_builtin_name(str(source)), request)


def _require_same_form(source: str | Path, form: Form, like: DataInfo | None) -> None:
    """Other data would reach the model without the preparation that it was trained with."""
    if like is None:
        return
    if like.table and like.kind == "array" and form != "table":
        raise DataError(f"The model was trained on a table, and {source} is none. Give one with its columns.")
    if form == "images" and like.kind != "image":
        raise DataError(
            f"The model was trained on {like.kind} data, and {source} holds images. Give {like.kind} data."
        )


def _unknown(source: str) -> DataError:
    close = get_close_matches(_letters(source), DATASETS, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    advice = _ADVICE.get(Path(source).suffix.lower())
    advice = advice or "To read a built-in set from a folder, give its name and --data-dir."
    return DataError(
        f"{source!r} is neither a built-in data set ({', '.join(DATASETS)}), nor a folder of images, nor a "
        f".csv, .tsv, .jsonl, .parquet, .npz or .npy file.{hint} {advice}"
    )


def _builtin_name(source: str) -> str:
    return next((name for name in DATASETS if _letters(name) == _letters(source)), "")


def _letters(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def _several(names: str | Path | Sequence[str]) -> Sequence[str]:
    return [str(names)] if isinstance(names, str | Path) else names


def warn_unused(source: str | Path, form: Form | None, data: Dataset, request: Request) -> None:
    """`form` is None for plain texts."""
    encodes_text = data.info.kind == "text" and form != "arrays"
    is_read = {
        **dict.fromkeys(_FOR_TABLES, form == "table"),
        **dict.fromkeys(("tokenizer", "max_length"), encodes_text),
        "label": form in ("table", "arrays"),
        "encoding": form in (None, "table") and Path(source).suffix.lower() not in PARQUET_SUFFIXES,
        "data_dir": form == "built-in" and data.name != "digits",
        "augment": data.train.is_augmented,
    }
    unused = [name for name, read in is_read.items() if not read and getattr(request, name)]
    options = [f"--{name.replace('_', '-')}" for name in unused]
    if request.standardize is False and form != "table":
        options.append("--no-standardize")
    if request.vocabulary and (request.tokenizer or not encodes_text):
        options.append("`vocabulary`")
    for option in options:
        warn(f"{option} has no effect with {source}.")
