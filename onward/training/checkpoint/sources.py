"""The frozen weights that a checkpoint leaves out, since the files that they were imported from have them."""

import hashlib
from pathlib import Path
from typing import TypedDict

import numpy as np

from onward.frontend.imported.model import ImportedModel, path_of
from onward.frontend.nn.module import Module, state_names
from onward.frontend.state import State

_CHUNK_ELEMENTS = 1 << 18


class Source(TypedDict):
    """A manifest's entry for one imported file. `file` is None for a model that was given in memory."""

    file: str | None
    sha256: dict[str, str]  # of each tensor that is left out, by its name


def is_left_out(state: State) -> bool:
    return state.frozen and state.from_source


class Sources:
    def __init__(self, model: Module) -> None:
        self._model = model
        # Only of states that are still views of their source, and so cannot have changed.
        self._hashes: dict[State, str] = {}

    def describe(self) -> list[Source]:
        """What a checkpoint records of the tensors that it leaves out."""
        files = {
            state: path_of(module)
            for _, module in self._model.named_modules()
            if isinstance(module, ImportedModel)
            for state in state_names(module)
        }
        by_file: dict[Path | None, dict[str, str]] = {}
        for state, name in state_names(self._model).items():
            if is_left_out(state):
                by_file.setdefault(files.get(state), {})[name] = self._hash(state)
        return [Source(file=str(path) if path else None, sha256=hashes) for path, hashes in by_file.items()]

    def mismatch(self, recorded: list[Source]) -> str | None:
        """Says why, if the model does not hold the tensors that a checkpoint left out."""
        states = {name: state for state, name in state_names(self._model).items()}
        for source in recorded:
            if changed := [name for name, old in source["sha256"].items() if self._hash(states[name]) != old]:
                return _explain(changed, source["file"])
        return None

    def _hash(self, state: State) -> str:
        if not state.from_source:
            return _sha256(state)
        if state not in self._hashes:
            self._hashes[state] = _sha256(state)
        return self._hashes[state]


def _sha256(state: State) -> str:
    """Hashes the values in the dtype that they train in, which is the same for a view and for its copy."""
    digest, elements = hashlib.sha256(), state.identity().reshape(-1)
    for start in range(0, elements.size, _CHUNK_ELEMENTS):
        chunk = np.ascontiguousarray(elements[start : start + _CHUNK_ELEMENTS], state.dtype)
        digest.update(chunk.view(np.uint8).data)
    return digest.hexdigest()


def _explain(changed: list[str], file: str | None) -> str:
    origin = file or "a model in memory"
    gone = ", which is gone" if file and not Path(file).exists() else ""
    more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
    return (
        f"its checkpoint leaves out the frozen weights that came from {origin}{gone}, and this model has "
        f"other values for {changed[0]!r}{more}. Load the model from that source as it was then, or "
        "from a copy of it."
    )
