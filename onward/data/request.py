"""Everything that decides how a file is read: the user's options, and what the model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from onward.data.dataset import DataInfo
from onward.data.readers.arrays import IGNORED_LABEL, Targets
from onward.data.tokenizer import DEFAULT_LENGTH, Encoder, Tokenizer
from onward.data.vocabulary import Vocabulary

Form = Literal["built-in", "arrays", "table", "images"]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the model requires of its data, as far as that is known before the data is read."""

    trained: bool = False  # A trained model gets unscaled numbers, unless it has stored a scaling.
    any_order: bool = False  # The order of the columns means nothing to it.
    text: bool | None = None  # whether it takes text, if that is known
    has_cache: bool = False  # whether it takes the keys and values of earlier tokens
    images: bool = False  # whether it is known to take images
    inputs: Mapping[str, str] = field(default_factory=dict)  # the type of each input that could be a column
    spellings: tuple[str, ...] = ()  # the strings that it compares its inputs with
    fills_gaps: bool = False  # It imputes missing numbers itself.
    class_names: tuple[str, ...] | None = None
    outputs: int | None = None  # of one row
    image_size: tuple[int, int] | None = None
    tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `load_dataset`, and a few that only the commands set."""

    data_dir: Path | None = None
    augment: bool | None = None  # None means the data set's default.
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
    own_loss: bool = False  # With the user's own loss, the model's outputs need not be classes.
    # To resume an old run: merge codes such as 1 and 01, and detect neither dates nor multi-label targets.
    old_guesses: bool = False
    # The commands set these, unless they resume a run that began without.
    augments_photos: bool = False
    finds_label_sets: bool = False
    has_label_sets: bool = False  # whether the task says that a row may have several labels
    shifted: bool = False  # --mean is subtracted later, from the first input
    model: Needs = field(default_factory=Needs)

    @property
    def augments(self) -> bool:
        """Whether the user's own images are augmented."""
        return self.augments_photos if self.augment is None else self.augment

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return (self.like and self.like.class_names) or self.model.class_names

    @property
    def classes(self) -> int | None:
        """The number of classes, if the model fixes it."""
        outputs = 0 if self.own_loss else self.model.outputs or 0
        return outputs if outputs > 1 else self.like.classes if self.like else None

    @property
    def may_be_multi_label(self) -> bool:
        return self.targets != "labels" and not self.old_guesses

    @property
    def takes_values(self) -> bool:
        """Whether one-hot targets stay as they are. Multi-label targets can be one-hot by chance."""
        return self.targets == "values" or bool(not self.targets and self.like and self.like.multi_label)

    @cached_property
    def encoder(self) -> Encoder | None:
        """The given or stored text encoder. If it is None, a vocabulary is built from the data."""
        stored = self.vocabulary or (self.like and (self.like.tokenizer or self.like.vocabulary))
        length = self.max_length or self.model.tokens or (stored.length if stored else DEFAULT_LENGTH)
        if self.tokenizer is not None:
            return Tokenizer.read(Path(self.tokenizer).expanduser(), length)
        return replace(stored, length=length) if stored else None
