"""Copies trained weights back into a PyTorch module."""

from typing import Any

import numpy as np

from onward.errors import OnwardError, ShapeError, warn
from onward.frontend.imported.analysis.findings import unlike_the_module
from onward.frontend.imported.files.pytorch import is_torch_module
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module, Saved, listed, saved_state
from onward.frontend.state import Buffer
from onward.runtime import exclusive


def copy_weights(model: Module, torch_module: Any) -> None:
    """Copies weights and statistics by name, with adapters merged. Changes nothing unless all of them fit."""
    if not (isinstance(model, Module) and is_torch_module(torch_module)):
        given = f"{type(model).__name__} and {type(torch_module).__name__}"
        raise OnwardError(f"copy_weights takes Onward's model and then a torch.nn.Module, not {given}.")
    import torch

    for _, part in model.named_modules():
        if isinstance(part, ImportedModel) and (reasons := unlike_the_module(analysis_of(part))):
            raise OnwardError(" ".join([*reasons, "Start from `onward.load(torch_module, example=x)`."]))
    theirs = dict(torch_module.named_buffers(remove_duplicate=False))
    theirs |= dict(torch_module.named_parameters(remove_duplicate=False))
    with exclusive(), torch.no_grad():
        sources = _matched(dict(saved_state(model)), theirs)
        for name, entry in sources.items():
            array = entry.numpy()
            theirs[name].copy_(torch.from_numpy(array if array.dtype.kind in "biuf" else array.astype("f")))
    copied = {id(theirs[name]) for name in sources}
    if left := [name for name, weight in torch_module.named_parameters() if id(weight) not in copied]:
        warn(f"The model has no weights called {listed(left)}, so the PyTorch module keeps its own.")


def _matched(ours: dict[str, Saved], theirs: dict[str, Any]) -> dict[str, Saved]:
    # A file may have constants that are no part of the module.
    fixed = {name for name, entry in ours.items() if isinstance(entry, Buffer) and entry.frozen}
    if homeless := ours.keys() - theirs.keys() - fixed:
        raise OnwardError(
            f"The PyTorch module has no place for {listed(homeless)}. Give it the layers that the model has."
        )
    matched = {name: entry for name, entry in ours.items() if name in theirs}
    first_names: dict[int, str] = {}
    for name, entry in matched.items():
        if tuple(theirs[name].shape) != entry.shape:
            raise ShapeError(
                f"{name!r} is {list(entry.shape)} in the model, but {list(theirs[name].shape)} in the "
                "PyTorch module. After `new_head`, give the module such a layer too."
            )
        first = first_names.setdefault(id(theirs[name]), name)
        if first != name and not np.array_equal(matched[first].numpy(), entry.numpy(), equal_nan=True):
            raise OnwardError(
                f"{first!r} and {name!r} are one weight in the PyTorch module, but differ in the model. "
                "`tie` them before training."
            )
    return matched
