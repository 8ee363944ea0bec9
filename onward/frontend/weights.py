"""A model's weights alone, in a safetensors file."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx_ir import DataType
from safetensors import SafetensorError, safe_open

from onward.errors import ModelError
from onward.frontend.imported.analysis.findings import warn_if_unlike_the_module
from onward.frontend.imported.files.saving import writing
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.nn.module import Module, listed, named_state, saved_state
from onward.ir import Array
from onward.ir.types import FLOAT32
from onward.runtime import exclusive

# In the metadata of both files of a portable step.
MANIFEST_KEY = "onward.step"
STEP_VERSION = 1


def save_weights(model: Module, path: str | os.PathLike[str]) -> None:
    """Writes `model.state_dict()`, whole or not at all, with a copy of only one tensor at a time."""
    with exclusive(), writing(path) as file:
        # The library needs all tensors in memory at once, so the header is written here and each follows it.
        entries, header, end = _entries(model), {}, 0
        dtypes = {name: getattr(entry, "dtype", FLOAT32) for name, entry in entries.items()}
        for name in sorted(entries, key=lambda name: -dtypes[name].itemsize):  # keeps each one aligned
            shape, code = entries[name].shape, DataType.from_numpy(dtypes[name]).short_name().upper()
            start, end = end, end + math.prod(shape) * dtypes[name].itemsize
            header[name] = {"dtype": code.replace("B8", "BOOL"), "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            array = entries[name] if isinstance(entries[name], np.ndarray) else entries[name].numpy()
            file.write(np.asarray(array, dtypes[name]).ravel().view(np.uint8).data)


def _entries(model: Module) -> Mapping[str, Any]:
    """The state dict without its copies, unless the user's class defines its own."""
    if type(model).state_dict not in (Module.state_dict, ImportedModel.state_dict):
        return model.state_dict()
    if isinstance(model, ImportedModel):
        warn_if_unlike_the_module(analysis_of(model))
    return dict(saved_state(model))


def load_weights(model: Module, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Changes nothing unless everything fits. Without `strict`, missing and extra names are ignored."""
    if not Path(path).is_file():
        raise ModelError(f"{path} is not a file. Check the path.")
    try:
        with safe_open(path, "numpy") as file:  # also checks the header against the size of the file
            manifest = (file.metadata() or {}).get(MANIFEST_KEY)
        arrays = _mapped(path)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} cannot be read as safetensors ({error}). Pickled weights are never read: write them "
            "with `safetensors.torch.save_file`."
        ) from None
    if manifest is not None:
        _load_trained(model, _weights_of_step(manifest, arrays, path), path)
        return
    own = dict(saved_state(model))
    # PyTorch counts a BatchNorm's batches, which a model file does not keep.
    wanted = {k: a for k, a in arrays.items() if k in own or not k.endswith("num_batches_tracked")}
    model.load_state_dict(wanted, strict=strict)


def _mapped(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The tensors as copy-on-write views of the file, where the library would copy them all."""
    content = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        if name != "__metadata__":
            dtype = DataType.from_short_name(entry["dtype"].replace("BOOL", "B8").lower()).numpy()
            arrays[name] = content[start:][slice(*entry["data_offsets"])].view(dtype).reshape(entry["shape"])
    return arrays


def _weights_of_step(manifest: str, state: dict[str, Array], path: object) -> dict[str, Array]:
    try:
        fields = json.loads(manifest)
        if fields["version"] != STEP_VERSION:
            raise ModelError(f"{path} is the state of a step of version {fields['version']}. Update Onward.")
        return {own: state[name] for own, name in fields["weights"].items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} does not hold what its manifest lists ({error!r}). Save all of the step's state."
        ) from None


def _load_trained(model: Module, arrays: dict[str, Array], path: object) -> None:
    """A step holds only what it changes, and LoRA's factors in place of the merged weights."""
    own = dict(named_state(model))
    if unfit := [name for name, array in arrays.items() if name not in own or own[name].shape != array.shape]:
        raise ModelError(
            f"The model has no place for {listed(unfit)} of {path}. Build it as it was when the step was "
            "exported, with the same head and LoRA."
        )
    for name, array in arrays.items():
        own[name].assign(array)
