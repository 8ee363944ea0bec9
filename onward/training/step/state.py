"""What a trainer keeps between steps, beside the model's own weights."""

from typing import Any

import numpy as np

from onward.frontend.nn.module import Module, state_names
from onward.frontend.optim.optimizer import SlotStore
from onward.frontend.state import Buffer, Parameter
from onward.training.step.loss_scale import LossScale

RESIDUAL = "residual."


class TrainingState:
    def __init__(
        self, model: Module, seed: int, *, scales_loss: bool = False, ema: float | None = None
    ) -> None:
        self.model, self.ema = model, ema
        for state in state_names(model):
            if not state.frozen:  # now, so that what an evaluation compiles before the first step stays valid
                state.make_writable()
        self.seed = Buffer(np.array(seed, np.int64))
        self.updates = Buffer(np.array(0, np.int64))
        self.first_row = Buffer(np.array(0, np.int64))
        self.learning_rate = Buffer(np.array(0, np.float32))
        self.slots: SlotStore = {}
        self.loss_scale = LossScale() if scales_loss else None
        # What the batches since the last update have added up to.
        self.gradient_sums: dict[Parameter, Buffer] = {}
        self.count = Buffer(np.array(0, np.float32))
        # What a sparse exchange has not sent yet. Each rank has its own.
        self.residuals: dict[Parameter, Buffer] = {}
        # Of the last update, before clipping. It costs a pass over the gradients, so it starts off.
        self.gradient_norm: Buffer | None = None
        # The names of the loss's terms, by whether the step trains.
        self.loss_terms: dict[bool, tuple[str, ...]] = {}

    def names(self) -> dict[Any, str]:
        """Every piece of state, with the name that it has in a graph or a file."""
        names = state_names(self.model)
        own = {name: state for name, state in vars(self).items() if isinstance(state, Buffer)}
        if self.loss_scale:
            own |= {f"loss_scale.{name}": state for name, state in vars(self.loss_scale).items()}
        for parameter, name in names.items():
            if isinstance(parameter, Parameter):
                own |= {f"{slot}.{name}": state for slot, state in self.slots.get(parameter, {}).items()}
                if parameter in self.gradient_sums:
                    own[f"gradient_sum.{name}"] = self.gradient_sums[parameter]
                if parameter in self.residuals:
                    own[f"{RESIDUAL}{name}"] = self.residuals[parameter]
        return names | {state: name for name, state in own.items()}
