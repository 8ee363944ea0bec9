"""Dynamic loss scaling inside the graph, which keeps small gradients within float16's range."""

import math
from collections.abc import Iterable

import numpy as np

from onward.frontend.state import Buffer
from onward.frontend.trace import Trace
from onward.ir import Value, constant, op, scope
from onward.ir.types import FLOAT32

INITIAL_SCALE = 2.0**14
GROWTH_INTERVAL = 500
# Without bounds, data that are all NaN or gradients that are all zero would drive the scale to 0 or infinity.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**40


class LossScale:
    """Halves on an overflow, and doubles after `GROWTH_INTERVAL` updates without one."""

    def __init__(self) -> None:
        self.factor = Buffer(np.array(INITIAL_SCALE, np.float32))
        self.clean_updates = Buffer(np.array(0, np.int64))

    def adapt(self, trace: Trace, finite: Value) -> None:
        with scope("loss_scale"):
            clean = op.Where(finite, self.clean_updates.value + 1, 0)
            grow = clean >= GROWTH_INTERVAL
            change = op.Where(finite, op.Where(grow, 2.0, 1.0), 0.5)
            trace.write(self.factor, op.Clip(self.factor.value * change, _SMALLEST, _LARGEST))
            trace.write(self.clean_updates, op.Where(grow, 0, clean))


def all_finite(trace: Trace, gradients: Iterable[Value]) -> Value:
    """Whether the gradients are finite, and the statistics that the trace has written so far."""
    # A buffer that holds infinities by design must not stop training for good.
    written = [
        new for state, new in trace.writes.items() if new.is_float and np.isfinite(state.elements()).all()
    ]
    with scope("loss_scale"):
        # One infinity or NaN spoils a sum.
        sums = [value.sum().astype(FLOAT32).reshape((1,)) for value in (*gradients, *written)]
        return abs(op.Concat(*sums, axis=0).sum()) < math.inf if sums else constant(True)


def write_only_if(trace: Trace, condition: Value) -> None:
    """Takes back all that the trace has written so far, unless `condition` holds."""
    with scope("loss_scale"):
        for state, new in trace.writes.items():
            trace.writes[state] = op.Where(condition, new, trace.reads[state])
