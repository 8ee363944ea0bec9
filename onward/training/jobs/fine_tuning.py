"""What `onward train` does unasked for a pretrained file: its input, its batch size and its epochs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from onward.data import Samples
from onward.data.load import form_of
from onward.frontend.imported.model import ImportedModel
from onward.training.jobs.card import Card
from onward.training.jobs.convention import Convention, file_beside, find_convention, read_config
from onward.training.jobs.interface import Declared
from onward.training.jobs.sources import ModelSource, Reading, has_open_size
from onward.training.trainer import Trainer

BATCH_SIZE = 32
TEXT_EPOCHS = 3


def with_files_beside(source: ModelSource, data_name: str, reading: Reading, *, recipe: bool) -> Reading:
    """Fills in the tokenizer and the image size, unless a flag or the model's own metadata gives them."""
    model = source._loaded
    if model is None or source.path is None or source.card.info:
        return reading
    inputs = _declared(model)
    if all("int" in each.dtype and len(each.row or ()) == 1 for each in inputs):
        # Without the recipe, a file with one input keeps getting the data's own vocabulary.
        wanted = form_of(data_name) in ("table", "built-in") and (recipe or len(inputs) > 1)
        found = file_beside(source.path, "tokenizer.json") if wanted else None
        return replace(reading, tokenizer=reading.tokenizer or found)
    takes_images = len(inputs[0].row or ()) == 3 and form_of(data_name) in ("images", "built-in", "arrays")
    if recipe and takes_images and has_open_size(model) and not reading.image_size:
        return replace(reading, image_size=config.size if (config := read_config(source.path)) else None)
    return reading


def choose_convention(
    source: ModelSource,
    trainer: Trainer,
    card: Card,
    rows_for: Callable[[Card], Samples],
    notes: Mapping[str, Any] | None,
) -> tuple[Convention, str]:
    """With the reason for it. `notes` are those of the run that is resumed."""
    assert source.path is not None and source._loaded is not None and card.info is not None
    if card.mean or card.std or source.card.info:
        given = (card.mean, card.std) != (source.card.mean, source.card.std)
        return Convention(card.mean, card.std), "as the flags say" if given else "as it was trained"
    if notes:
        mean, std = (notes[key] and tuple(notes[key]) for key in ("mean", "std"))
        return Convention(mean, std), "as when the run began"
    if "int" in _declared(source._loaded)[0].dtype:
        return Convention(None, (1 / 255,)), "since it takes integers"
    if config := read_config(source.path):
        return config.convention, f"from {config.path.name}"
    return find_convention(trainer, lambda each: rows_for(replace(card, **vars(each))), card.info.classes)


def _declared(model: ImportedModel) -> list[Declared]:
    return [Declared.of(port) for port in model._file.inputs]
