"""What a model's file says about the data that it takes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir

from onward.data.request import Needs
from onward.frontend.imported.analysis.structure import answering_outputs
from onward.frontend.imported.interface import port_of
from onward.frontend.imported.labels import Labels, own_labels
from onward.frontend.imported.language.ports import is_cache
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module
from onward.training.preparation.conversion import InputSpec

_STRING_TABLES = ("cats_strings", "keys_strings")


def input_specs(model: Module) -> dict[str, InputSpec]:
    """The inputs that a file declares. A model in Python declares none."""
    ports = analysis_of(model).inputs if isinstance(model, ImportedModel) else []
    return {port.name: InputSpec.of(port) for port in ports}


def needs_of(model: ImportedModel) -> Needs:
    file, rows = analysis_of(model), input_specs(model)
    first = next(iter(rows.values()), InputSpec())
    columns = all(spec.row in ((), (1,)) for spec in rows.values())
    tables = [
        node.attributes[name] for node in file.nodes for name in _STRING_TABLES if name in node.attributes
    ]
    return Needs(
        trained=True,
        has_cache=any(map(is_cache, file.inputs)),
        images=len(first.row or ()) == 3,
        inputs={name: spec.dtype for name, spec in rows.items()} if columns else {},
        spellings=tuple(dict.fromkeys(text for table in tables for text in table.value)),
        fills_gaps=any(map(_fills_nan, file.nodes)),
        class_names=tuple(map(str, graph_labels(model))) or None,
        outputs=output_width(model),
        image_size=_image_size(first.row or ()),
        tokens=first.row[0] if first.row and len(first.row) == 1 and "int" in first.dtype else None,
    )


def output_width(model: Module) -> int | None:
    """The size of one row of the output that a loss reads, if the file declares it."""
    ports = (
        map(port_of, answering_outputs(analysis_of(model).graph)) if isinstance(model, ImportedModel) else []
    )
    shape = next((port.shape for port in ports if "float" in port.dtype), None)
    if not shape or not all(isinstance(size, int) for size in shape[1:]):
        return None
    long = [int(size or 0) for size in shape[1:] if size != 1]
    return None if len(long) > 1 else max(long, default=1)


def graph_labels(model: Module) -> Labels:
    """The class labels in a file's graph. The names that a run has stored are in its `DataInfo` instead."""
    return own_labels(analysis_of(model).labels) if isinstance(model, ImportedModel) else ()


def _fills_nan(node: onnx_ir.Node) -> bool:
    return node.op_type == "Imputer" and bool(np.isnan(node.attributes.get_float("replaced_value_float", 0)))


def _image_size(row: Sequence[int | None]) -> tuple[int, int] | None:
    sides = row if len(row) == 2 else row[1:] if row[:1] in ((1,), (3,)) else row[:2]
    return (sides[0], sides[1]) if len(row) in (2, 3) and sides[0] and sides[1] else None
