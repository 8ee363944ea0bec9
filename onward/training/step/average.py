"""An exponential moving average of the weights. It lies in the optimizer's slots, so checkpoints have it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from onward.frontend.optim.optimizer import Slots, SlotStore
from onward.frontend.state import Buffer, Parameter
from onward.ir import Value, op

_AVERAGE, _COUNT = "ema", "ema_count"
_WARMUP = 10


def trace_average(weight: Value, slots: Slots, decay: float) -> None:
    """The decay rises from 0, or the first weights would outweigh the rest of a short run."""
    slots.add(_COUNT, np.int64(0))
    rate = op.Max(_WARMUP / (_WARMUP + slots[_COUNT].astype(np.float32)), 1 - decay)
    slots[_AVERAGE] += (weight - slots[_AVERAGE]) * rate.astype(weight.dtype)
    slots[_COUNT] += 1


def install_average(store: SlotStore) -> None:
    for parameter, average in _averages(store).items():
        parameter.assign(average.numpy())


@contextmanager
def averaged(store: SlotStore) -> Iterator[None]:
    """Inside, the model holds the average, if there is one."""
    latest = {parameter: parameter.numpy() for parameter in _averages(store)}
    install_average(store)
    try:
        yield
    finally:
        for parameter, array in latest.items():
            parameter.assign(array)


def _averages(store: SlotStore) -> dict[Parameter, Buffer]:
    return {p: s[_AVERAGE] for p, s in store.items() if _COUNT in s and s[_COUNT].numpy() and not p.frozen}
