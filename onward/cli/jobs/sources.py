"""What MODEL and DATA name."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from onward.cli.jobs.factory import call_factory, is_python
from onward.cli.jobs.tuning import Tuning
from onward.data import DataInfo, Dataset
from onward.data.load import form_of, read
from onward.data.readers.files import warn
from onward.data.request import Needs, Request
from onward.errors import ModelError, OnwardError
from onward.frontend.imported.model import ImportedModel, analysis_of, load
from onward.frontend.nn.init import manual_seed
from onward.frontend.nn.module import Module
from onward.training.checkpoint.run_folder import CHECKPOINT_FOLDER, MODEL_FILE
from onward.training.preparation.card import Card
from onward.training.preparation.needs import needs_of, without_labels


class Catalog(NamedTuple):
    """The built-in models, which this package may not import."""

    names: Collection[str]
    build: Callable[..., Module]
    defaults: Callable[[str], Any]
    general_defaults: Any
    table_defaults: Any
    takes_text: Callable[[str], bool]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the data is read and prepared."""

    data_dir: Path | None = None
    limit: int | None = None
    image_size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    label: Sequence[str] | None = None
    text: Sequence[str] | None = None
    drop: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    fill_missing: bool = False
    standardize: bool | None = None
    decimal: str | None = None
    tokenizer: Path | None = None
    max_length: int | None = None
    old_guesses: bool = False  # to resume a run that began with them


class ModelSource:
    """A file is read at once, since it says how to read the data. Other models are sized from the data."""

    def __init__(self, source: str, catalog: Catalog, tuning: Tuning, seed: int = 0) -> None:
        manual_seed(seed)
        self.builtin = source.lower() if source.lower() in catalog.names else None
        self.defaults = [
            *([catalog.defaults(self.builtin)] if self.builtin else []),
            catalog.general_defaults,
        ]
        self.path: Path | None = None
        self.card = Card()
        self._source, self._catalog, self._tuning = source, catalog, tuning
        self._loaded: ImportedModel | None = None
        if self.builtin or is_python(source):
            tuning.refuse_cut(source)
            self.name = self.builtin or Path(source.rpartition(":")[0] or source).stem
            return
        self.path = model_file(source, catalog.names)
        self.name = self.path.resolve().parent.name if self.path.name == MODEL_FILE else self.path.stem
        self._loaded = load(self.path, outputs=tuning.cut or None)
        self.card = Card.from_metadata(analysis_of(self._loaded).original.metadata_props)
        if tuning.cut or tuning.classes:
            self.card = self.card.with_other_output(tuning.classes)

    def require_trained(self) -> None:
        if self.builtin and not self._tuning.weights:
            raise OnwardError(
                f"{self.builtin} has no trained weights. Give a run's folder, its model.onnx, or --weights."
            )

    def defaults_for(self, data_name: str) -> list[Any]:
        is_table = (
            self.builtin and not self._catalog.takes_text(self.builtin) and form_of(data_name) == "table"
        )
        return [self._catalog.table_defaults, *self.defaults] if is_table else self.defaults

    def request(self, reading: Reading, like: DataInfo | None = None, **options: Any) -> Request:
        """What the model has stored about its data, or else `like`, overrules the guesses from a file."""
        stored, needs = self.card.info, Needs()
        if self.builtin:
            needs = Needs(any_order=True, text=self._catalog.takes_text(self.builtin))
        elif self._loaded:
            needs = needs_of(self._loaded)
        if self._tuning.classes:
            stored = stored and without_labels(stored)
            needs = replace(needs, class_names=None, outputs=1 if self._tuning.classes == 1 else None)
        flags = {key: value for key, value in vars(reading).items() if value is not None}
        own = {key: value for key, value in flags.items() if key not in ("mean", "std")}
        shifted = bool(reading.mean or self.card.mean)
        return Request(like=like or stored, model=needs, shifted=shifted, **own, **options)

    def read(self, name: str, reading: Reading, like: DataInfo | None = None, **options: Any) -> Dataset:
        data, limit = read(name, self.request(reading, like, **options)), reading.limit
        if data.info.table and self._tuning.weights and not (like or self.card.info):
            warn("Weights alone do not say how columns were scaled, so this table's own means are used.")
        if limit is None:
            return data
        return replace(data, train=data.train.head(limit), val=data.val and data.val.head(limit))

    def build(self, info: DataInfo | None, reading: Reading) -> Module:
        if self._loaded:
            return self._tuning.apply(self._loaded)
        if info and self._tuning.classes:
            info = replace(info, classes=self._tuning.classes)
        if not self.builtin:
            model = call_factory(self._source, info)
        elif info is None:
            raise OnwardError(f"{self.builtin} is sized from the data. Name some with --data.")
        elif info.tokenizer:
            raise OnwardError("The built-in models make their own vocabulary. Leave out --tokenizer.")
        elif reading.mean or reading.std:
            raise OnwardError(
                "The built-in models normalise their input themselves. Leave out --mean and --std."
            )
        else:
            model = self._catalog.build(self.builtin, info, image_size=reading.image_size)
        return self._tuning.apply(model)

    def card_for(self, info: DataInfo | None, reading: Reading) -> Card:
        """The flags overrule what the model has stored. A built-in model resizes its input itself."""
        if reading.image_size and info and info.kind != "image":
            raise OnwardError("--image-size is for images, and the data holds none. Leave it out.")
        return replace(
            self.card,
            info=info,
            mean=tuple(reading.mean) if reading.mean else self.card.mean,
            std=tuple(reading.std) if reading.std else self.card.std,
            image_size=None if self.builtin else reading.image_size or self.card.image_size,
        )


def model_file(source: str, builtin: Collection[str] = ()) -> Path:
    """A run's folder stands for its model."""
    path = Path(source).expanduser()
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if (path / CHECKPOINT_FOLDER).is_dir():
        raise ModelError(f"The run in {path} has not written its {MODEL_FILE} yet. Finish it with --resume.")
    if builtin and not path.exists() and not path.suffix and len(path.parts) < 2:
        close = get_close_matches(source.lower(), builtin, n=1)
        raise ModelError(
            f"{source!r} is not a built-in model ({', '.join(builtin)}), an .onnx file, a run's folder or "
            f"file.py:factory.{f' Did you mean {close[0]}?' if close else ''}"
        )
    return path
