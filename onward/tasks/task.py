"""The base class of the tasks. Its methods come in the order in which a command calls them."""

import io
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onward import models
from onward.backends import BackendChoice
from onward.data import DataInfo, Dataset, Samples, read_texts
from onward.data.dataset import describe_text
from onward.data.load import form_of, read, warn_unused
from onward.data.readers.arrays import Targets
from onward.data.request import Request
from onward.data.text import decode_text, split_lines
from onward.data.tokenizer import Tokenizer, TokenRows
from onward.errors import DataError, OnwardError
from onward.frontend.imported.files.saving import writing
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.surgery.head import last_layer
from onward.frontend.losses import Loss
from onward.frontend.nn.module import Module
from onward.frontend.optim import FineTune
from onward.models.catalog import TABLE_DEFAULTS, TrainingDefaults
from onward.tasks.answers import WRITERS, Origins, Predictor, Table
from onward.training.evaluation import inference_batch_size
from onward.training.metrics import Metric
from onward.training.preparation.card import Card
from onward.training.preparation.folder import TOKENIZER, Files, ModelFolder
from onward.training.preparation.inputs import prepare_samples
from onward.training.preparation.standalone import Splice

_FINE_TUNING_BATCH_SIZE, _FINE_TUNING_TEXT_EPOCHS = 32, 3


@dataclass(frozen=True)
class DataSource:
    """What the user gave as DATA, and how to read it."""

    name: str
    request: Request
    folder: ModelFolder = field(default_factory=ModelFolder)  # the model's
    options: Mapping[str, Any] = field(default_factory=dict)  # what the model has stored for its task

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.name))  # noqa: PTH111 (it leaves an unknown ~user as it is)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The given or stored one, or else that of the model's folder."""
        request = (
            self.request
            if self.request.encoder
            else replace(self.request, tokenizer=self.folder.find(TOKENIZER))
        )
        if not isinstance(encoder := request.encoder, Tokenizer):
            raise DataError(
                "The model's file does not say how text becomes ids. Give --tokenizer tokenizer.json."
            )
        return encoder

    @cached_property
    def dataset(self) -> Dataset:
        """The data as the general readers see it. It is read once, and only if it is asked for."""
        return read(self.name, self.request)


@dataclass(frozen=True)
class Clues:
    """What a task is guessed from. `width` is the size of one row of the model's output, if it is known."""

    loss: str | None
    width: int | None = None
    known_info: DataInfo | None = None
    source: DataSource | None = None

    @property
    def info(self) -> DataInfo | None:
        """May run the general readers, so a task with a file layout of its own looks at `source` instead."""
        return self.known_info or (self.source.dataset.info if self.source else None)


@dataclass(frozen=True)
class Prediction:
    """The command `predict`, before any data is read. `model` builds the model when it is called."""

    source: DataSource
    card: Card
    model: Callable[[], Module]
    choice: BackendChoice
    out: Path | None
    batch_size: int | None
    max_new_tokens: int
    deliver: Callable[[Table, int], None]  # shows or writes so many answers

    def predictor(self, task: "Task", rows: Samples) -> tuple[Predictor, Samples]:
        """The model, and the rows as it takes them."""
        model = self.model()
        rows = task.prepare(rows, model, self.card, self.source.name)
        size = self.batch_size or inference_batch_size(rows)
        return Predictor(task.wrap(model, self.card), self.card.info, self.choice, size), rows


class Task(ABC):
    name: ClassVar[str]
    # What the data must hold. It completes the sentence "The task NAME needs ...".
    needs: ClassVar[str]
    # How the general readers take a file's labels when the user names this task.
    targets: ClassVar[Targets]
    # The losses by the names that `--loss` takes. The first is the default.
    losses: ClassVar[Mapping[str, Callable[..., Loss]]]
    # The kinds of file that `write` takes.
    suffixes: ClassVar[tuple[str, ...]] = tuple(WRITERS)
    # Whether no built-in model suits it.
    needs_a_file: ClassVar[bool] = False
    # Whether scoring a few hundred rows, to check the data and to judge the run, would rival training.
    is_slow_to_score: ClassVar[bool] = False

    @abstractmethod
    def suits(self, clues: Clues) -> bool:
        """Whether this task is the right guess."""

    def read(self, source: DataSource) -> Dataset:
        """Reads labelled data."""
        return source.dataset

    def read_unlabelled(self, source: DataSource) -> tuple[Samples, DataInfo, Origins | None]:
        """Reads the rows that `predict` answers. For a text model, DATA may be the text itself."""
        name, request, form = source.name, source.request, form_of(source.name)
        is_text = form is None or (form != "built-in" and " " in name and not os.path.exists(name))  # noqa: PTH110
        if not (is_text and (encoder := request.encoder)):
            data = source.dataset
            return data.val or data.train, data.info, Origins("file", data.files) if data.files else None
        texts, stored = texts_in(name, request.encoding)[: request.limit], request.like
        info = describe_text(encoder, *((stored.classes, stored.class_names) if stored else ()))
        rows = Samples(TokenRows(encoder).add(texts).finish())
        warn_unused("plain text", None, Dataset(name, rows, None, info), request)
        return rows, info, Origins("text", texts)

    @abstractmethod
    def accepts(self, data: Dataset, request: Request) -> bool:
        """Whether the data holds what `needs` says. It is asked only if the user names the task."""

    def model_info(self, data: Dataset, loss: str | None) -> DataInfo:
        """The description that sizes a new model, so that it gets the outputs that the loss needs."""
        return data.info

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        """Changes a file's graph for training, before it is frozen or adapted. `classes` is the flag."""
        # An encoder's hidden states answer no question about a row.
        target, count = data.train.target, data.info.classes or data.info.target_size
        is_encoder = (
            data.info.tokenizer
            and np.ndim(target) <= 2
            and np.size(target[0]) <= count
            and _gives_states(model)
        )
        if classes or is_encoder:
            model.new_head(classes or count)

    def spare_from_lora(self, model: ImportedModel) -> None:  # noqa: B027
        """Freezes the weights that get no adapters unless --lora-on names them."""

    def options(self, folder: ModelFolder) -> dict[str, Any]:
        """JSON for the card's `task_options`. It is asked unless the model has stored them."""
        return {}

    def wrap(self, model: Module, card: Card) -> Module:
        """What trains, is scored and answers: the model, or a `Wrapper`. Other hooks get the model itself."""
        return model

    def default_loss(self, width: int | None) -> str:
        return next(iter(self.losses))

    def recipes(self, builtin: str | None, info: DataInfo, *, fine_tunes: bool) -> list[TrainingDefaults]:
        """The first is the default. A later one applies if the user names its optimizer."""
        general = TrainingDefaults()
        if fine_tunes:
            epochs = _FINE_TUNING_TEXT_EPOCHS if info.kind == "text" else general.epochs
            size, decay = _FINE_TUNING_BATCH_SIZE, FineTune.weight_decay
            return [TrainingDefaults("finetune", FineTune.lr, 0, decay, size, epochs)]
        if builtin is None:
            return [general]
        for_tables = [TABLE_DEFAULTS] if info.table and info.kind != "text" else []
        return [*for_tables, models.defaults(builtin), general]

    def prepare(self, samples: Samples, model: Module, card: Card, origin: str) -> Samples:
        """Converts rows to the batches that the model takes. `origin` names them in messages."""
        return prepare_samples(samples, model, card, origin)

    def check_model(self, model: Module, data: Dataset, loss: str) -> None:  # noqa: B027
        """Raises or warns before training if the model does not match the data."""

    def files(self, folder: ModelFolder, card: Card) -> Files:
        """What the run's folder gets beside the model and the usual files of `folder`, or in their place."""
        return {}

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        """What is computed on held-out rows beside the loss and the accuracy. `--metric` adds to it."""
        return []

    def predict(self, asked: Prediction) -> bool:
        """Does the whole command and returns True, if the task's answers are no table of its rows."""
        return False

    @abstractmethod
    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        """Runs the model, and turns its output into one answer for each row."""

    def decode(self, splice: Splice) -> None:
        """Adds the outputs of a standalone file."""
        raise OnwardError(f"The task {self.name} has nothing to add to the file. Leave out --standalone.")

    def write(self, answers: Table, out: Path) -> None:
        with writing(out) as file:
            text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
            WRITERS[out.suffix.lower()](answers, text)
            text.detach()


def _gives_states(model: ImportedModel) -> bool:
    shape = analysis_of(model).outputs[0].shape or ()
    return len(shape) == 3 and not isinstance(shape[1], int) and not last_layer(analysis_of(model).graph)


def texts_in(name: str, encoding: str | None) -> list[str]:
    """Reads standard input or a file of one text a line. Anything else is the text itself."""
    if name == "-":
        origin = "The standard input"
        return split_lines(decode_text(sys.stdin.buffer.read(), origin, encoding), origin)
    if not name.strip():
        raise DataError("The text is empty. Give a text, a file of one text a line, or - for standard input.")
    looks_like_path = len(name.split()) == 1 and ("/" in name or Path(name).suffix[1:].isalnum())
    is_file = looks_like_path or name.lower().endswith(".txt") or os.path.isfile(name)  # noqa: PTH113
    return read_texts(name, encoding=encoding) if is_file else [name]
