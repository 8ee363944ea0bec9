"""AdamW for pretrained weights, with a rate for each tensor that follows from its size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onward.frontend.imported.pretrained import adapter_bases, is_matrix, new_parameters
from onward.frontend.nn.module import Module
from onward.frontend.optim.algorithms import AdamW
from onward.frontend.optim.optimizer import Slots, SlotStore
from onward.frontend.state import Parameter
from onward.ir import Value, op

# The slots that hold the recipe, so that a checkpoint keeps it.
_SCALE, _DELAY = "scale", "delay"
_HEAD_START = 20  # updates in which only the new, random weights train
# Random weights have far to go, and an adapter changes a few directions where a full update changes all.
_RANDOM_BOOST, _ADAPTER_BOOST = 10, 20
_MIN_SIZE = 0.02  # a bias of zeros must move too


@dataclass(eq=False)
class FineTune(AdamW):
    """`lr` is a relative change: the head gets up to all of it, and the body's layers share it.

    One absolute rate cannot suit all files, since folding BatchNorm into a convolution rescales its
    weights, and the changes of many layers add up.
    """

    lr: float = 0.05
    weight_decay: float = 0
    clip_norm: float | None = field(default=1.0, kw_only=True)

    def _apply(
        self, gradients: Mapping[Parameter, Value], lr: Value, store: SlotStore, model: Module
    ) -> None:
        set_rates(model, store)
        super()._apply(gradients, lr, store, model)

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        slots.add("count", np.int64(0))
        done, delay = slots["count"].astype(np.float32), slots[_DELAY]
        ramp = op.Clip((done + 1 - delay) / op.Max(delay, 1), 0, 1)
        return super()._update(w, g, lr * (slots[_SCALE] * ramp).astype(lr.dtype), slots)


def set_rates(model: Module, store: SlotStore, head: Mapping[Parameter, float] | None = None) -> None:
    """For the parameters that have no rate yet. `head` has the scales of a head that is trained already."""
    parameters = [p for _, p in model.named_parameters() if not p.frozen and _SCALE not in store.get(p, {})]
    if not parameters:
        return
    head, bases = head or {}, adapter_bases(model)
    random = new_parameters(model).difference(head)
    body = (p for _, p in model.named_parameters() if not (p in random or p in head or p in bases))
    depth = max(1, sum(is_matrix(p.shape) for p in body))
    boost = _RANDOM_BOOST / max(1, sum(is_matrix(p.shape) for p in random) / 2)  # a decoder's layers share it
    delay = _HEAD_START if any(not p.frozen for p in random) else 0
    for parameter in parameters:
        if parameter in head:
            scale = head[parameter]
        elif parameter in bases:  # one of the two factors starts at zero
            scale = _size(parameter if parameter.numpy().any() else bases[parameter]) * _ADAPTER_BOOST / depth
        else:
            scale = _size(parameter) * (boost if parameter in random else 1 / depth)
        slots = Slots(parameter, store)
        slots.add(_SCALE, np.float32(scale))
        slots.add(_DELAY, np.float32(0 if parameter in random else delay))


def scale_rates(store: SlotStore, factor: float) -> None:
    for scale in (slots[_SCALE] for slots in store.values() if _SCALE in slots):
        scale.assign(scale.numpy() * np.float32(factor))


def _size(parameter: Parameter) -> float:
    rms = float(np.sqrt(np.mean(np.square(parameter.numpy(), dtype=np.float32))))
    return rms if rms and is_matrix(parameter.shape) else max(rms, _MIN_SIZE)
