"""Cuts a file at the front, so that inner tensors become its inputs."""

from collections.abc import Sequence

import onnx_ir

from onward.errors import ModelError, OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import data_inputs, inlined
from onward.frontend.imported.files.metadata import DATA_INFO_KEY, TRAINING_KEY
from onward.frontend.imported.probing import probes
from onward.frontend.imported.surgery.editing import remove_unused, with_tensors
from onward.ir import TensorType


def starting_at(model: onnx_ir.Model, names: Sequence[str]) -> onnx_ir.Model:
    """Old inputs that are still needed, such as an attention mask, come after the new ones."""
    old = {str(value.name) for value in data_inputs(model.graph)}
    copy, cuts = with_tensors(inlined(model), [name for name in names if name not in old] or names)
    traced = _traced_types(copy)
    new = {str(value.name): value for value in data_inputs(copy.graph) if value.name in names}
    for cut in cuts:
        types, name = traced.get(str(cut.name)), str(cut.name)
        if not types:
            raise ModelError(
                f"The shape of {name!r} cannot be worked out. `onward inspect` says what is in the way."
            )
        sizes = [set(axis) for axis in zip(*(each.shape for each in types), strict=True)]
        shape = [axis.pop() if len(axis) == 1 else None for axis in sizes]
        new[name] = onnx_ir.val(name, onnx_ir.DataType.from_numpy(types[0].dtype), onnx_ir.Shape(shape))
        cut.name = f"{name}.cut"
        cut.replace_all_uses_with(new[name])
    rest = [value for value in copy.graph.inputs if value not in new.values()]
    order = {name: position for position, name in enumerate(names)}
    copy.graph.inputs.clear()
    copy.graph.inputs.extend([*sorted(new.values(), key=lambda v: order.get(str(v.name), 0)), *rest])
    remove_unused(copy.graph)
    if unread := [name for name, value in new.items() if value not in copy.graph.inputs]:
        raise ModelError(f"The model's outputs do not depend on {unread[0]!r}, so it cannot start there.")
    for key in (DATA_INFO_KEY, TRAINING_KEY):  # they describe the old input
        copy.metadata_props.pop(key, None)
    return copy


def _traced_types(model: onnx_ir.Model) -> dict[str, list[TensorType]]:
    """By name, each tensor's type for inputs of several sizes. An axis in which they differ is dynamic."""
    found: dict[str, list[TensorType]] = {}
    file = Analysis(model)
    for probe in (*probes(file), *probes(file, rows=2)):
        try:
            probe.run()
        except OnwardError:
            continue
        for value, traced in probe.values.items():
            found.setdefault(str(value.name), []).append(traced.type)
    return found
