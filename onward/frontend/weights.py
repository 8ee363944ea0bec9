"""A model's weights alone, in a safetensors file."""

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from onward.errors import ModelError
from onward.frontend.imported.files.saving import writing
from onward.frontend.nn.module import Module, listed, named_state, saved_state
from onward.ir import Array

__all__ = ["load_weights", "save_weights"]

# In the metadata of both files of a portable step.
MANIFEST_KEY = "onward.step"
STEP_VERSION = 1


def save_weights(model: Module, path: str | os.PathLike[str]) -> None:
    """Writes `model.state_dict()`, whole or not at all."""
    with writing(path) as file:
        file.write(save(model.state_dict()))


def load_weights(model: Module, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Changes nothing unless everything fits. Without `strict`, missing and extra names are let pass."""
    if not Path(path).is_file():
        raise ModelError(f"{path} is not a file. Check the path.")
    try:
        arrays = load_file(path)
        with safe_open(path, "numpy") as file:
            manifest = (file.metadata() or {}).get(MANIFEST_KEY)
    except (OSError, SafetensorError, AttributeError, TypeError, ValueError) as error:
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
