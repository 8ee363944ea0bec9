"""Copies of a trainer's state between two updates, under the names that checkpoints store."""

from collections.abc import Mapping

import numpy as np

from onward.frontend.nn.module import state_names
from onward.frontend.state import Buffer, State
from onward.ir import Array
from onward.training.step.state import TrainingState
from onward.training.step.stepper import Stepper

Arrays = dict[str, Array]

MODEL, OPTIMIZER, TRAINER = "model/", "optimizer/", "trainer/"


def stored_state(state: TrainingState) -> dict[str, State]:
    """All state but the gradient sums, which are zero between updates, and the gradient norm."""
    weights = state_names(state.model)
    stored = {MODEL + name: weight for weight, name in weights.items()}
    for parameter, slots in state.slots.items():
        if parameter in weights:
            stored |= {f"{OPTIMIZER}{slot}/{weights[parameter]}": buffer for slot, buffer in slots.items()}
    seen = {*stored.values(), *state.gradient_sums.values(), state.gradient_norm}
    return stored | {TRAINER + name: other for other, name in state.names().items() if other not in seen}


def capture(stepper: Stepper) -> Arrays:
    """A copy of the state that a step changes."""
    return {name: state.numpy() for name, state in stored_state(stepper.state).items() if not state.frozen}


def restore(stepper: Stepper, arrays: Mapping[str, Array], updates: int) -> None:
    """Slots that `arrays` lacks did not exist yet, so they go back to zero."""
    state = stepper.state
    _add_slots(state, arrays)
    for name, held in stored_state(state).items():
        if name in arrays:
            held.assign(arrays[name])
        elif name.startswith(OPTIMIZER):
            held.variable.write(0)
    stepper.rewind(updates)


def _add_slots(state: TrainingState, arrays: Mapping[str, Array]) -> None:
    """An optimizer makes its slots when it is first traced, unless they exist already."""
    parameters = dict(state.model.named_parameters())
    for name, array in arrays.items():
        if name.startswith(OPTIMIZER):
            slot, _, owner = name.removeprefix(OPTIMIZER).partition("/")
            if owner not in parameters:  # a fixed filter that an earlier release trained
                continue
            slots = state.slots.setdefault(parameters[owner], {})
            if slot not in slots:
                slots[slot] = Buffer(array)


def first_non_finite(stepper: Stepper, earlier: Mapping[str, Array]) -> str | None:
    """The name of a piece of state that is no longer finite. A mask may have held infinities all along."""
    for name, state in stored_state(stepper.state).items():
        if not (state.frozen or _is_finite(state.elements())) and _is_finite(earlier.get(name, np.zeros(0))):
            return name
    return None


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())
