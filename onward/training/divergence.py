"""Finds the step and the op at which training stopped being finite.

A step overwrites the weights, so the run is replayed from the last snapshot. The step that fails is then
compiled once more, with a flag for each tensor and no writes.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from onward.backends import BackendChoice
from onward.frontend.inputs import count_rows, inputs_of
from onward.frontend.jit.compiled import Compiled
from onward.frontend.tensor import Tensor
from onward.frontend.trace import TRAINING, NeedsDataError, Trace, baking_as_needed
from onward.ir import Value, op
from onward.ir.graph import ancestors
from onward.ir.types import FLOAT32
from onward.training.checkpoint.snapshot import Arrays, capture, first_non_finite, restore
from onward.training.feeds import RankBatch, run_updates
from onward.training.step.batch import HostBatch
from onward.training.step.stepper import Stepper
from onward.training.step.tracer import packed

_LOWER_RATE = "Lower the learning rate, clip the gradients, or check the scale of the data."


def explain(stepper: Stepper, snapshot: Arrays, updates: int, batches: Iterable[RankBatch]) -> str:
    """`batches` are those since `snapshot`. Leaves the trainer as it was before the step that failed."""
    noticed, world = stepper.updates, stepper.world
    restore(stepper, snapshot, updates)
    for group, score in run_updates(stepper, batches):
        # The score is that of all ranks, but each rank has state of its own.
        loss_is_finite = math.isfinite(score.total)
        if not loss_is_finite or any(world.share(first_non_finite(stepper, snapshot))):
            restore(stepper, snapshot, updates)
            cause = next((cause for cause in world.share(_find_cause(stepper, group)) if cause), _LOWER_RATE)
            what = "The weights stop being finite" if loss_is_finite else "The loss is not finite"
            return f"{what} at step {updates + 1}. {cause}"
        snapshot, updates = capture(stepper), stepper.updates
        if updates >= noticed:
            break
    return f"The loss or a weight is not finite at step {noticed}, though not in a replay. {_LOWER_RATE}"


def _find_cause(stepper: Stepper, group: list[RankBatch]) -> str | None:
    causes, row = [], 0
    for x, y, _ in group:
        rows = stepper.world.share(count_rows(inputs_of(stepper.model, x)))
        stepper.state.first_row.variable.write(row + sum(rows[: stepper.world.global_rank]))
        with suppress(NeedsDataError):  # a `forward` that branches on its data cannot be compiled
            if rows[stepper.world.global_rank]:
                causes.append(baking_as_needed(partial(_probe, stepper, x, y), TRAINING))
        row += sum(rows)
    stepper.state.first_row.variable.write(0)
    return next((cause for cause in causes if cause), None)


def _probe(stepper: Stepper, x: object, y: np.ndarray | None, trace: Trace) -> str | None:
    """Runs the step on one batch without its writes, and describes the first value that is not finite."""
    batch, names = HostBatch.of(stepper.model, x, y), stepper.state.names()
    loss = stepper.tracer.whole(trace, batch, accuracy=False)["total"]
    results = [loss, *trace.writes.values()]
    used = [*results, *(value for node in ancestors(results) for value in node.operands)]
    watched = [value for value in dict.fromkeys(used) if value.is_float and not value.static]
    flags = packed({str(i): _count_non_finite(value) for i, value in enumerate(watched)})
    trace.writes = {}
    choice = stepper.jit.choice
    counts = Compiled(
        trace, Tensor(flags), names, BackendChoice("portable", choice.backend.device, choice.threads)
    )(batch.arrays)
    non_finite = {value for value, count in zip(watched, counts, strict=True) if count}
    sources = {value: f"The batch's {name!r}" for name, value in trace.feeds.items()}
    sources |= {value: f"The weight {names.get(state)!r}" for state, value in trace.reads.items()}
    ends = [loss] if loss in non_finite else [value for value in results if value in non_finite]
    return _describe(_origin(ends, non_finite), sources, loss) if ends else None


def _count_non_finite(value: Value) -> Value:
    wide = value if value.dtype.itemsize >= 4 else value.astype(FLOAT32)
    return op.Or(op.IsNaN(wide), op.IsInf(wide)).astype(FLOAT32).sum()


def _origin(ends: list[Value], non_finite: set[Value]) -> Value:
    """The earliest value from which a chain of non-finite values leads to one of `ends`.

    An infinity that does no harm, as in an attention mask, is on no such chain.
    """
    chain, pending = set(), list(ends)
    while pending:
        value = pending.pop()
        if value not in chain:
            chain.add(value)
            pending.extend(non_finite.intersection(value.node.operands if value.node else ()))
    return min(chain, key=lambda value: value.node.serial if value.node else -1)


def _describe(origin: Value, sources: Mapping[Value, str], loss: Value) -> str:
    node = origin.node
    if node is None:
        return f"{sources[origin]} holds NaN or infinity. Remove such values."
    if node.scope in ("loss", "optimizer"):
        where = f" in the {node.scope}"
    else:
        where = f" in {node.scope!r}" if node.scope else ""
        where += ", in the backward pass" if loss.node and node.serial > loss.node.serial else ""
    return f"The first op to give NaN or infinity is {node.op.rpartition(':')[2]}{where}. {_LOWER_RATE}"
