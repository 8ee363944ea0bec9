"""What `fit` and `evaluate` do with a file's metadata, so that they agree with the commands."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from onward.data import DataInfo, Dataset, Samples
from onward.data.load import is_frame, read
from onward.data.readers.arrays import Targets
from onward.data.request import Needs, Request
from onward.errors import warn
from onward.frontend.imported.files.metadata import DATA_INFO_KEY
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.losses import Loss
from onward.frontend.nn.module import Module
from onward.training.preparation.card import Card, card_of, loss_name
from onward.training.preparation.inputs import prepare_samples
from onward.training.preparation.needs import needs_of
from onward.training.preparation.splits import split_as_in_training

# So that a second DataFrame gets the classes and categories of the first.
_read_before: WeakKeyDictionary[Module, DataInfo] = WeakKeyDictionary()


def read_if_frame(data: Any, model: Module, loss: Loss, like: DataInfo | None = None) -> Any:
    """A DataFrame is read as a file of that table would be, and as the model's earlier tables were."""
    if not is_frame(data):
        return data
    name = loss_name(loss)
    targets: Targets | None = None if name is None else "labels" if name == "cross_entropy" else "values"
    # A model in Python is later called on plain arrays, so its numbers are not scaled behind its back.
    needs = needs_of(model) if isinstance(model, ImportedModel) else Needs(trained=True)
    request = Request(
        like=like or card_of(model).info or _read_before.get(model), targets=targets, model=needs
    )
    dataset = read("DataFrame", request, data)
    _read_before[model] = dataset.info
    return dataset


def rows_to_score(data: Dataset, model: Module) -> Samples:
    split = split_as_in_training(data, card_of(model).info)
    if split.val and not data.val:
        warn(
            f"The model was trained on {len(split.train):,} rows of {data.name}, so only the other "
            f"{len(split.val):,} are scored. To score all, pass the data set's `train`."
        )
    return split.val or split.train


def prepared_for(model: Module, samples: Samples) -> Samples:
    """Converts the rows from a reader to what a file takes. The user's own arrays stay as they are."""
    info = samples.read_as
    if info is None or not isinstance(model, ImportedModel):
        return samples
    card = card_of(model)
    if card == Card() and info.kind != "image":
        return samples
    if card.info and _was_read_differently(info, card.info):
        warn(
            "The data has other classes, columns, scales or words than the model was trained with. "
            "Pass the model's `DataInfo` to `load_dataset` as `like`."
        )
    # Classes can be mapped to the labels in the file only if `like` has given them the stored order.
    alike = card.info and card.info.class_names == info.class_names
    known = info if alike else replace(info, class_names=None)
    return prepare_samples(samples, model, replace(card, info=known), "The data")


def note_training(model: Module, info: DataInfo | None, loss: Loss) -> dict[str, str]:
    """Returns the metadata for the trained model. A file with a card is updated at once, for `export`."""
    old = card_of(model)
    if old == Card() and not (info and info.multi_label):
        return {DATA_INFO_KEY: info.to_json()} if info else {}
    card = replace(old, info=info or (old.info and replace(old.info, split=None)))
    if (name := loss_name(loss)) != old.loss:
        card = replace(card, task=None, loss=name, loss_options={})
    metadata = card.to_metadata()
    if isinstance(model, ImportedModel) and old != Card():
        analysis_of(model).original.metadata_props.update(metadata)
    return metadata


def _was_read_differently(info: DataInfo, stored: DataInfo) -> bool:
    return bool(
        (stored.class_names and info.class_names and info.class_names != stored.class_names)
        or (stored.table and info.table and info.table.columns != stored.table.columns)
        or (stored.vocabulary and info.vocabulary and info.vocabulary.words != stored.vocabulary.words)
    )
