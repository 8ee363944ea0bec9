"""Everything that decides how a file is read: the user's options, and what the model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from onward.data.dataset import DataInfo
from onward.data.readers.arrays import IGNORED_LABEL, Targets
from onward.data.text import Vocabulary
from onward.data.tokenizer import DEFAULT_LENGTH, Encoder, Tokenizer

Form = Literal["built-in", "arrays", "table", "images"]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What is known of the model before the data is read."""

    trained: bool = False  # so it expects numbers as they are, unless it has stored something else
    any_order: bool = False  # it gives the order of the columns no meaning
    text: bool | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # the type of each input that could be a column
    spellings: tuple[str, ...] = ()  # the strings that it compares its inputs with
    fills_gaps: bool = False
    class_names: tuple[str, ...] | None = None
    outputs: int | None = None  # of one row
    image_size: tuple[int, int] | None = None
    tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `load_dataset`, and a few that only the commands set."""

    data_dir: Path | None = None
    augment: bool | None = None  # where the data set has a usual augmentation, unless False
    vocabulary: Vocabulary | None = None
    labelled: bool = True
    like: DataInfo | None = None
    targets: Targets | None = None
    ignored: int = IGNORED_LABEL
    label: Sequence[str] = ()
    text: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    fill_missing: bool = False
    standardize: bool | None = None
    decimal: str | None = None
    tokenizer: str | Path | None = None
    max_length: int | None = None
    image_size: int | None = None
    encoding: str | None = None
    limit: int | None = None  # a reader may stop after so many rows of a split
    own_loss: bool = False  # so the model's outputs need not be classes
    # For a run that began before codes stayed apart, and dates and multi-label targets were known:
    old_guesses: bool = False
    shifted: bool = False  # --mean is subtracted later, from the first input
    model: Needs = field(default_factory=Needs)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return (self.like and self.like.class_names) or self.model.class_names

    @property
    def classes(self) -> int | None:
        """How many the model has, if that is settled."""
        outputs = 0 if self.own_loss else self.model.outputs or 0
        return outputs if outputs > 1 else self.like.classes if self.like else None

    @property
    def may_be_multi_label(self) -> bool:
        return self.targets != "labels" and not self.old_guesses

    @property
    def takes_values(self) -> bool:
        """Whether one-hot rows stay as they are. Those of a multi-label model may be so by chance."""
        return self.targets == "values" or bool(not self.targets and self.like and self.like.multi_label)

    @cached_property
    def encoder(self) -> Encoder | None:
        """What turns text into ids, unless that is left to a vocabulary of the data's own."""
        stored = self.vocabulary or (self.like and (self.like.tokenizer or self.like.vocabulary))
        length = self.max_length or self.model.tokens or (stored.length if stored else DEFAULT_LENGTH)
        if self.tokenizer is not None:
            return Tokenizer.read(Path(self.tokenizer).expanduser(), length)
        return replace(stored, length=length) if stored else None
