"""What `onward train` chooses by itself: the batch size, the epochs, and the files beside a model."""

from dataclasses import replace

from onward.cli.jobs.sources import ModelSource, Reading
from onward.data import Dataset
from onward.data.load import form_of
from onward.frontend.imported.model import analysis_of
from onward.training.preparation.fitting import has_open_size
from onward.training.preparation.image_config import file_beside, read_config
from onward.training.preparation.interface import Declared

_RECIPE_BATCH_SIZE, _RECIPE_TEXT_EPOCHS = 32, 3
_SMALLEST_BATCH, _UPDATES_PER_EPOCH = 8, 16


def batch_size_for(source: ModelSource, data: Dataset, *, recipe: bool, may_shrink: bool) -> int:
    """On few rows, a built-in model needs smaller batches to get enough updates."""
    size: int = _RECIPE_BATCH_SIZE if recipe else source.defaults[0].batch_size
    while (
        may_shrink
        and source.builtin
        and size > _SMALLEST_BATCH
        and len(data.train) < _UPDATES_PER_EPOCH * size
    ):
        size //= 2
    return size


def epochs_for(source: ModelSource, data: Dataset, *, recipe: bool) -> int:
    return _RECIPE_TEXT_EPOCHS if recipe and data.info.kind == "text" else int(source.defaults[0].epochs)


def with_files_beside(source: ModelSource, data_name: str, reading: Reading, *, recipe: bool) -> Reading:
    """Fills in the tokenizer and the image size, unless a flag or the model's own metadata gives them."""
    model = source._loaded
    if model is None or source.path is None or source.card.info:
        return reading
    inputs = [Declared.of(port) for port in analysis_of(model).inputs]
    if all("int" in each.dtype and len(each.row or ()) == 1 for each in inputs):
        # Without the recipe, a file with one input keeps getting the data's own vocabulary.
        wanted = form_of(data_name) in ("table", "built-in") and (recipe or len(inputs) > 1)
        found = file_beside(source.path, "tokenizer.json") if wanted else None
        return replace(reading, tokenizer=reading.tokenizer or found)
    takes_images = len(inputs[0].row or ()) == 3 and form_of(data_name) in ("images", "built-in", "arrays")
    if recipe and takes_images and has_open_size(model) and not reading.image_size:
        return replace(reading, image_size=config.size if (config := read_config(source.path)) else None)
    return reading
