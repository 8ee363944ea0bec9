"""What a model's file says about the data that it takes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir

from onward.data import DataInfo, Samples
from onward.data.request import Needs
from onward.data.tokenizer import IDS, MASK, TYPES
from onward.errors import DataError
from onward.frontend.imported.analysis.structure import answering_outputs
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.labels import Labels, own_labels
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module, input_names
from onward.ir import Array
from onward.training.preparation.interface import Declared

_STRING_TABLES = ("cats_strings", "keys_strings")
# How the name of an input tells which of a tokenizer's arrays it takes.
_TOKEN_ROLES = (("mask", MASK), ("type", TYPES), ("segment", TYPES), ("position", None), ("", IDS))


def needs_of(model: ImportedModel) -> Needs:
    file = analysis_of(model)
    rows = {port.name: Declared.of(port) for port in file.inputs}
    first = next(iter(rows.values()), Declared())
    columns = all(declared.row in ((), (1,)) for declared in rows.values())
    tables = [
        node.attributes[name] for node in file.nodes for name in _STRING_TABLES if name in node.attributes
    ]
    return Needs(
        trained=True,
        inputs={name: declared.dtype for name, declared in rows.items()} if columns else {},
        spellings=tuple(dict.fromkeys(text for table in tables for text in table.value)),
        fills_gaps=any(map(_fills_nan, file.nodes)),
        class_names=tuple(map(str, _own_labels(model))) or None,
        outputs=output_width(model),
        image_size=_image_size(first.row or ()),
        tokens=first.row[0] if first.row and len(first.row) == 1 and "int" in first.dtype else None,
    )


def output_width(model: Module) -> int | None:
    """How many numbers a row of the output that a loss reads has, if the file says so."""
    ports = (
        map(port_of, answering_outputs(analysis_of(model).graph)) if isinstance(model, ImportedModel) else []
    )
    shape = next((port.shape for port in ports if "float" in port.dtype), None)
    if not shape or not all(isinstance(size, int) for size in shape[1:]):
        return None
    long = [int(size or 0) for size in shape[1:] if size != 1]
    return None if len(long) > 1 else max(long, default=1)


def without_labels(info: DataInfo) -> DataInfo:
    table = info.table and replace(info.table, labels=())
    return replace(info, classes=None, class_names=None, table=table)


def in_models_terms(samples: Samples, model: Module, info: DataInfo | None) -> Samples:
    """Names a tokenizer's arrays as the model does, and gives a file the labels that it numbers itself."""
    labels, target = _own_labels(model), samples.target
    own_numbers = labels and isinstance(labels[0], int)
    if own_numbers and info and info.class_names and target is not None and target.dtype.kind == "i":
        known = (target >= 0) & (target < len(labels))
        samples = samples.with_target(np.where(known, np.take(labels, target, mode="clip"), target))
    if info and info.tokenizer and IDS in samples.input_names:
        roles = _token_roles(input_names(model))
        samples = samples.map_inputs(lambda given: {name: _token_input(given, role) for name, role in roles})
    return samples


def _own_labels(model: Module) -> Labels:
    """Those in a file's graph. The names that a run stored come with its description of the data."""
    return own_labels(analysis_of(model).labels) if isinstance(model, ImportedModel) else ()


def _fills_nan(node: onnx_ir.Node) -> bool:
    return node.op_type == "Imputer" and bool(np.isnan(node.attributes.get_float("replaced_value_float", 0)))


def _image_size(row: Sequence[int | None]) -> tuple[int, int] | None:
    sides = row if len(row) == 2 else row[1:] if row[:1] in ((1,), (3,)) else row[:2]
    return (sides[0], sides[1]) if len(row) in (2, 3) and sides[0] and sides[1] else None


def _token_roles(names: Sequence[str]) -> list[tuple[str, str | None]]:
    roles = [(name, next(role for word, role in _TOKEN_ROLES if word in name.lower())) for name in names]
    if [role for _, role in roles].count(IDS) != 1:
        raise DataError(
            f"The model takes {', '.join(names)}, but a tokenizer gives {IDS}, {MASK} and {TYPES}. "
            "Export the model with those inputs, or save its inputs by name in a .npz file."
        )
    return roles


def _token_input(given: dict[str, Array], role: str | None) -> Array:
    positions: Array = np.maximum(given[MASK].cumsum(axis=1) - 1, 0) if role is None else given[role]
    return positions
