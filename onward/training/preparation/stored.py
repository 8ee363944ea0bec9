"""What `fit` and `evaluate` do with a file's metadata, so that they agree with the commands."""

from dataclasses import replace

from onward.data import DataInfo, Dataset, Samples
from onward.data.readers.files import warn
from onward.frontend.imported.files.metadata import DATA_INFO_KEY
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.losses import LOSSES, Loss
from onward.frontend.nn.module import Module
from onward.training.preparation.card import Card
from onward.training.preparation.fitting import fitted
from onward.training.preparation.splits import split_as_in_training


def card_of(model: Module) -> Card:
    return Card.from_metadata(
        analysis_of(model).original.metadata_props if isinstance(model, ImportedModel) else {}
    )


def rows_to_score(data: Dataset, model: Module) -> Samples:
    split = split_as_in_training(data, card_of(model).info)
    if split.val and not data.val:
        warn(
            f"The model was trained on {len(split.train):,} rows of {data.name}, so only the other "
            f"{len(split.val):,} are scored. To score all, pass the data set's `train`."
        )
    return split.val or split.train


def prepared_for(model: Module, samples: Samples) -> Samples:
    """Rows as a reader gave them are fitted to a file. The user's own are taken as ready."""
    info = samples.read_as
    if info is None or not isinstance(model, ImportedModel):
        return samples
    card = card_of(model)
    if card == Card() and info.kind != "image":
        return samples
    if card.info and _is_read_otherwise(info, card.info):
        warn(
            "The data has other classes, columns, scales or words than the model was trained with. "
            "Pass the model's `DataInfo` to `load_dataset` as `like`."
        )
    # The names of the classes place them among a file's own only if `like` has put them in its order.
    alike = card.info and card.info.class_names == info.class_names
    known = info if alike else replace(info, class_names=None)
    return fitted(samples, model, replace(card, info=known), "The data", images=info.kind == "image")


def note_training(model: Module, info: DataInfo | None, loss: Loss) -> dict[str, str]:
    """The metadata of a model that is trained on. A file that has some gets it at once, for `export`."""
    old = card_of(model)
    if old == Card() and not (info and info.multi_label):
        return {DATA_INFO_KEY: info.to_json()} if info else {}
    name = next((name for name, known in LOSSES.items() if type(known) is type(loss)), None)
    card = replace(old, info=info or (old.info and replace(old.info, split=None)))
    metadata = (card if name == old.loss else replace(card, loss=name, loss_options={})).to_metadata()
    if isinstance(model, ImportedModel) and old != Card():
        analysis_of(model).original.metadata_props.update(metadata)
    return metadata


def _is_read_otherwise(info: DataInfo, stored: DataInfo) -> bool:
    return bool(
        (stored.class_names and info.class_names and info.class_names != stored.class_names)
        or (stored.table and info.table and info.table.columns != stored.table.columns)
        or (stored.vocabulary and info.vocabulary and info.vocabulary.words != stored.vocabulary.words)
    )
