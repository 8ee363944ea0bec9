"""Opens what the user gave as MODEL, and changes it as the flags say."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from onward import models
from onward.cli.jobs.factory import call_factory, is_python
from onward.cli.options import DataOptions, ModelOptions
from onward.data import DataInfo, Dataset
from onward.data.load import form_of
from onward.data.request import Needs, Request
from onward.data.tokenizer import Tokenizer
from onward.errors import ModelError, OnwardError, warn
from onward.frontend.imported.model import ImportedModel, load, new_head_of
from onward.frontend.imported.pretrained import is_pretrained
from onward.frontend.nn.init import manual_seed
from onward.frontend.nn.module import Module
from onward.frontend.weights import load_weights
from onward.models.catalog import takes_only_images, takes_text
from onward.tasks.task import DataSource, Task
from onward.training.checkpoint.run_folder import CHECKPOINT_FOLDER, MODEL_FILE
from onward.training.preparation.card import Card, card_of, without_labels
from onward.training.preparation.folder import (
    PREPROCESSOR_CONFIG,
    TOKENIZER,
    TOKENIZER_FILES,
    Files,
    ModelFolder,
    model_in,
)
from onward.training.preparation.image_config import read_config
from onward.training.preparation.inputs import has_open_size
from onward.training.preparation.needs import input_specs, needs_of, output_width

Shaper = Callable[[ImportedModel], None]


class ModelSource:
    """A file is loaded at once, since it says how to read the data. Other models are sized from the data."""

    def __init__(self, source: str, tuning: ModelOptions, reading: DataOptions, seed: int = 0) -> None:
        manual_seed(seed)
        self.builtin = source.lower() if source.lower() in models.MODELS else None
        self.path: Path | None = None
        self.card, self.folder = Card(), ModelFolder()
        self._source, self._tuning, self.reading = source, tuning, reading
        self._file: ImportedModel | None = None
        if self.builtin or is_python(source):
            if tuning.cut:
                raise OnwardError(
                    f"--cut names a tensor of an .onnx file, and {source} is none. Export it first."
                )
            self.name = self.builtin or Path(source.rpartition(":")[0] or source).stem
            return
        self.path = model_file(source, models.MODELS)
        self.name, self.folder = _model_name(self.path, Path(source).expanduser()), ModelFolder(self.path)
        self._file = load(self.path, outputs=tuning.cut or None)
        self.card = card_of(self._file)
        if tuning.cut or tuning.classes:
            self.card = self.card.with_other_output(tuning.classes)

    @cached_property
    def is_pretrained(self) -> bool | None:
        return is_pretrained(self._file) if self._file else None

    def use_files_beside(self, data_name: str, *, fine_tunes: bool) -> None:
        """Takes a pretrained file's tokenizer or image size from its folder, unless they are known."""
        if self._file is None or self.path is None or self.card.info:
            return
        inputs, form, reading = list(input_specs(self._file).values()), form_of(data_name), self.reading
        if all("int" in each.dtype and len(each.row or ()) == 1 for each in inputs):
            # Without the recipe, a file with one input gets a vocabulary made from the data.
            if form in (None, "table", "built-in") and (
                fine_tunes or (len(inputs) > 1 and self.is_pretrained)
            ):
                tokenizer = reading.tokenizer or self.folder.find(TOKENIZER)
                self.reading = replace(reading, tokenizer=tokenizer)
        elif fine_tunes and has_open_size(self._file) and not reading.image_size:
            takes_images = len(inputs[0].row or ()) == 3 and form in ("images", "built-in", "arrays")
            if takes_images and (config := read_config(self.path)):
                self.reading = replace(reading, image_size=config.size)

    def request(self) -> Request:
        """How to read data for this model. What it has stored about its data overrules any guess."""
        stored, reading, needs = self.card.info, self.reading, Needs()
        if self.builtin:
            needs = Needs(
                any_order=True, text=takes_text(self.builtin), images=takes_only_images(self.builtin)
            )
        elif self._file:
            needs = needs_of(self._file)
        if self._tuning.classes:
            stored = stored and without_labels(stored)
            needs = replace(needs, class_names=None, outputs=1 if self._tuning.classes == 1 else None)
        return Request(
            like=stored,
            model=needs,
            augment=False,
            shifted=bool(reading.mean or self.card.mean),
            data_dir=reading.data_dir,
            limit=reading.limit,
            image_size=reading.image_size,
            label=reading.label or (),
            text=reading.text or (),
            drop=reading.drop or (),
            categorical=reading.categorical or (),
            fill_missing=reading.fill_missing,
            standardize=reading.standardize,
            decimal=reading.decimal,
            encoding=reading.encoding,
            tokenizer=reading.tokenizer,
            max_length=reading.max_length,
        )

    def data(self, name: str, request: Request) -> DataSource:
        return DataSource(name, request, self.folder, self.card.task_options)

    def build_for(self, task: Task, data: Dataset, loss: str | None) -> Module:
        """A model to train. The task may give a file another head."""
        if self.builtin and task.needs_a_file:
            raise OnwardError(f"No built-in model suits the task {task.name}. Give a pretrained .onnx file.")

        def shape(file: ImportedModel) -> None:
            task.shape(file, data, self._tuning.classes, self.folder)
            if self._tuning.lora and not self._tuning.lora_on:
                task.spare_from_lora(file)

        return self.build(task.model_info(data, loss), shape)

    def build(self, info: DataInfo | None, shape: Shaper | None = None) -> Module:
        if info and info.table and self._tuning.weights and not self.card.info:
            warn("Weights alone do not say how columns were scaled, so this table's own means are used.")
        if self._file:
            return tune(self._file, self._tuning, shape)
        if info and self._tuning.classes:
            info = replace(info, classes=self._tuning.classes)
        if not self.builtin:
            model = call_factory(self._source, info)
        elif info is None:
            raise OnwardError(f"{self.builtin} is sized from the data. Name some with --data.")
        elif info.tokenizer:
            raise OnwardError("The built-in models make their own vocabulary. Leave out --tokenizer.")
        elif self.reading.mean or self.reading.std:
            raise OnwardError(
                "The built-in models normalise their input themselves. Leave out --mean and --std."
            )
        else:
            model = models.build(self.builtin, info, image_size=self.reading.image_size)
        return tune(model, self._tuning)

    def card_for(self, info: DataInfo | None, task: Task | None = None) -> Card:
        """The flags overrule what the model has stored. A built-in model resizes its input itself."""
        reading = self.reading
        if reading.image_size and info and info.kind != "image":
            raise OnwardError("--image-size is for images, and the data holds none. Leave it out.")
        options = self.card.task_options
        if task and not (options and self.card.task == task.name):
            options = task.options(self.folder)
        return replace(
            self.card,
            info=info,
            task_options=options,
            mean=tuple(reading.mean) if reading.mean else self.card.mean,
            std=tuple(reading.std) if reading.std else self.card.std,
            image_size=None if self.builtin else reading.image_size or self.card.image_size,
        )

    def companions(self, task: Task, card: Card) -> Files:
        """The files that the run's folder gets from the model's. None says what is no longer true."""
        if self._file is None or card.info is None:
            return {}
        reading, files = self.reading, self.folder.companions(self._new_labels(self._file, card.info))
        if reading.mean or reading.std:
            files.pop(PREPROCESSOR_CONFIG, None)
        own = self.folder.find(TOKENIZER)
        tokenizer = card.info.tokenizer
        is_other = tokenizer and not (own and Tokenizer.read(own, tokenizer.length) == tokenizer)
        if is_other or card.info.vocabulary:
            files = {name: content for name, content in files.items() if name not in TOKENIZER_FILES}
            files |= {TOKENIZER: tokenizer.definition.encode()} if tokenizer else {}
        return files | task.files(self.folder, card)

    def _new_labels(self, file: ImportedModel, info: DataInfo) -> Sequence[str] | None:
        """The name of each output, or None if the outputs mean what they did."""
        names, width = info.class_names or (), output_width(file)
        if not (names or new_head_of(file)):
            return () if self._tuning.cut else None
        if not names and info.table and not info.classes:
            names = tuple(label.name for label in info.table.labels)
        count = width or self._tuning.classes or info.classes or 0
        # A single output is the score of the second of two classes.
        return [*names, *map(str, range(len(names), count))][-count:]


def _model_name(path: Path, given: Path) -> str:
    """A file that is just called model.onnx is named after its folder."""
    if given.is_dir() and path != given / MODEL_FILE and not path.resolve().parent.match("models--*/blobs"):
        return given.resolve().name
    if path.name != MODEL_FILE:
        return path.stem
    folder = path.resolve().parent
    # The Hugging Face cache links each file to models--OWNER--NAME/blobs/HASH.
    return folder.parent.name.rpartition("--")[2] if folder.match("models--*/blobs") else folder.name


def model_file(source: str, builtin: Collection[str] = ()) -> Path:
    """Finds the .onnx file. A folder stands for the model in it."""
    path = Path(source).expanduser()
    if (path / CHECKPOINT_FOLDER).is_dir() and not (path / MODEL_FILE).is_file():
        raise ModelError(f"The run in {path} has not written its {MODEL_FILE} yet. Finish it with --resume.")
    if path.is_dir():
        return model_in(path)
    if builtin and not path.exists() and not path.suffix and len(path.parts) < 2:
        close = get_close_matches(source.lower(), builtin, n=1)
        raise ModelError(
            f"{source!r} is not a built-in model ({', '.join(builtin)}), an .onnx file, a run's folder or "
            f"file.py:factory.{f' Did you mean {close[0]}?' if close else ''}"
        )
    return path


def tune(model: Module, options: ModelOptions, shape: Shaper | None = None) -> Module:
    """Changes the structure, loads weights, freezes, and then adds adapters. A new head always trains."""
    if (options.lora_alpha is not None or options.lora_on) and options.lora is None:
        raise OnwardError(f"--lora-{'on' if options.lora_on else 'alpha'} needs --lora, the rank.")
    imported = model if isinstance(model, ImportedModel) else None
    if imported:
        _restructure(imported, options, shape)
    elif options.lora or options.tie or options.untie or options.untie_merged:
        raise OnwardError("--lora, --tie and --untie change an .onnx file. Export this model first.")
    if options.weights:
        load_weights(model, options.weights)
    if options.train_only:
        model.freeze()
    for pattern in options.train_only or ():
        model.unfreeze(pattern)
    for pattern in options.freeze or ():
        model.freeze(pattern)
    for pattern in (*(options.unfreeze or ()), *(new_head_of(imported) if imported else ())):
        model.unfreeze(pattern)
    if imported and options.lora:
        imported.add_lora(options.lora, options.lora_on or "*", alpha=options.lora_alpha)
    return model


def _restructure(model: ImportedModel, options: ModelOptions, shape: Shaper | None) -> None:
    if shape:
        shape(model)
    elif options.classes:
        model.new_head(options.classes)
    if options.untie_merged:
        model.untie()
    for pattern in options.untie or ():
        model.untie(pattern)
    for pair in options.tie or ():
        copy, equals, name = pair.partition("=")
        if not equals:
            raise OnwardError(f"--tie takes COPY=WEIGHT, two names of parameters, not {pair!r}.")
        model.tie(name, copy)
