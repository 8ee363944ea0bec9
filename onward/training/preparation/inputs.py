"""Converts the rows from a reader to what a model takes."""

from collections.abc import Sequence

import numpy as np

from onward.data import DataInfo, Samples
from onward.data.readers.files import listed
from onward.data.samples import UNNAMED_INPUT
from onward.data.tokenizer import IDS, MASK, TYPES
from onward.errors import DataError, warn
from onward.frontend.nn.module import Module, input_names
from onward.ir import Array
from onward.training.preparation.card import Card
from onward.training.preparation.conversion import Conversion, InputSpec
from onward.training.preparation.needs import graph_labels, input_specs

# A word in an input's name tells which of a tokenizer's arrays it takes. Positions come from the mask.
_TOKEN_ROLES = (("mask", MASK), ("type", TYPES), ("segment", TYPES), ("position", None), ("", IDS))


def prepare_samples(samples: Samples, model: Module, card: Card, origin: str) -> Samples:
    """`card.info` describes the rows, and `origin` names them in messages."""
    samples = with_model_names(samples.with_info(None), model, card.info)
    declared, images = input_specs(model), bool(card.info and card.info.kind == "image")
    own, keys = input_names(model), list(samples.take([0]).inputs)
    if not declared and len(own) == len(keys) == 1 and keys[0] not in (*own, UNNAMED_INPUT):
        declared = {own[0]: InputSpec()}  # a single input needs no matching name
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
        warn(f"The model has no input for the data's {unused}.")
    return converted


def has_open_size(model: Module) -> bool:
    """Whether a file leaves the size of its input's rows to the caller."""
    return any(None in (spec.row or ()) for spec in input_specs(model).values())


def with_model_names(samples: Samples, model: Module, info: DataInfo | None) -> Samples:
    """Uses the model's names for a tokenizer's arrays, and its graph's integer labels for the classes."""
    labels, target = graph_labels(model), samples.target
    has_integers = labels and isinstance(labels[0], int)
    if has_integers and info and info.class_names and target is not None and target.dtype.kind == "i":
        known = (target >= 0) & (target < len(labels))
        samples = samples.with_target(np.where(known, np.take(labels, target, mode="clip"), target))
    if info and info.tokenizer and IDS in samples.input_names:
        roles = _token_roles(input_names(model))
        samples = samples.map_inputs(lambda given: {name: _token_input(given, role) for name, role in roles})
    return samples


def _token_roles(names: Sequence[str]) -> list[tuple[str, str | None]]:
    roles = [(name, next(role for word, role in _TOKEN_ROLES if word in name.lower())) for name in names]
    if [role for _, role in roles].count(IDS) != 1:
        raise DataError(
            f"The model takes {', '.join(names)}, but a tokenizer gives {IDS}, {MASK} and {TYPES}. "
            "Export the model with those inputs, or save its inputs by name in a .npz file."
        )
    return roles


def _token_input(given: dict[str, Array], role: str | None) -> Array:
    array: Array = np.maximum(given[MASK].cumsum(axis=1) - 1, 0) if role is None else given[role]
    return array
