"""Turns a reader's rows into what a model takes."""

import warnings

from onward.data import Samples
from onward.data.readers.files import listed
from onward.data.samples import UNNAMED_INPUT
from onward.errors import DataError, OnwardWarning
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module, input_names
from onward.training.preparation.card import Card
from onward.training.preparation.interface import Conversion, Declared
from onward.training.preparation.needs import in_models_terms


def fitted(samples: Samples, model: Module, card: Card, origin: str, *, images: bool) -> Samples:
    """The rows as the model takes them. `origin` is what the user called them."""
    samples = in_models_terms(samples.with_info(None), model, card.info)
    ports = analysis_of(model).inputs if isinstance(model, ImportedModel) else []
    declared = {port.name: Declared.of(port) for port in ports}
    own, keys = input_names(model), list(samples.take([0]).inputs)
    if not ports and len(own) == len(keys) == 1 and keys[0] not in (*own, UNNAMED_INPUT):
        declared = {own[0]: Declared()}  # an only input needs no matching name
    if not (declared or card.mean or card.std or card.image_size):
        return samples
    converted = samples.map_inputs(Conversion(declared, images, card.mean, card.std, card.image_size))
    given = samples.take([0]).inputs
    try:
        taken = converted.take([0]).inputs
    except DataError as error:
        table = card.info and card.info.table
        columns = (
            f" Its columns are {listed([c.name for c in table.columns], 20)}; see --drop." if table else ""
        )
        raise DataError(f"{origin}: {error}{columns}") from None
    if len(given) > len(taken):
        unused = ", ".join(repr(name) for name in given if name not in taken)
        warnings.warn(f"The model has no input for the data's {unused}.", OnwardWarning, stacklevel=2)
    return converted


def has_open_size(model: Module) -> bool:
    """Whether a file leaves the size of its input's rows to the caller."""
    ports = analysis_of(model).inputs if isinstance(model, ImportedModel) else []
    return any(None in (Declared.of(port).row or ()) for port in ports)
