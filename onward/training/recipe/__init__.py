"""What `fit` does for `optim.FineTune`: the head first, frozen BatchNorm statistics, and a schedule."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onward.errors import OnwardWarning
from onward.frontend.imported.pretrained import moving_statistics
from onward.frontend.optim import CosineDecay, Warmup
from onward.frontend.optim.fine_tune import set_rates
from onward.frontend.optim.schedules import Schedule
from onward.training.feeds import Feed, RowFeed
from onward.training.plan import Plan
from onward.training.progress import Progress
from onward.training.recipe.start import start
from onward.training.step.stepper import Stepper

_WARMUP_SHARE, _SHORTEST_WARMUP = 0.1, 10


@contextmanager
def fine_tuning(
    stepper: Stepper,
    feed: Feed,
    plan: Plan,
    progress: Progress,
    *,
    rereadable: bool,
    looks_random: bool,
    say: Callable[[str], None],
) -> Iterator[None]:
    """Wraps the epochs of a run. A resumed run has its head and its rates from the checkpoint."""
    model, optimizer = stepper.model, stepper.optimizer
    statistics, own_schedule = moving_statistics(model), optimizer.schedule
    try:
        # Small batches of other images would replace the statistics that the later layers were trained on.
        for statistic in statistics:
            statistic.frozen = True
        optimizer.schedule = own_schedule or _schedule(stepper, feed, plan, progress)
        if not progress.updates and looks_random:
            message = "The weights look random, and FineTune's rates are too low to train from scratch."
            warnings.warn(message, OnwardWarning, stacklevel=6)
        if rereadable and not progress.updates:
            start(stepper, feed, say)
        set_rates(model, stepper.state.slots)
        yield
    finally:
        optimizer.schedule = own_schedule
        for statistic in statistics:
            statistic.frozen = False


def count_warmup(updates: int) -> int:
    return max(int(_WARMUP_SHARE * updates), _SHORTEST_WARMUP)


def _schedule(stepper: Stepper, feed: Feed, plan: Plan, progress: Progress) -> Schedule:
    """Counts from the start of this run, which need not be the trainer's first."""
    per_update = (
        stepper.accumulate * stepper.world.world_size * (plan.batch_size if isinstance(feed, RowFeed) else 1)
    )
    per_epoch = math.ceil((feed.length or 0) / per_update)
    first = progress.updates - len(progress.history) * per_epoch - math.ceil(progress.position / per_update)
    if not per_epoch:
        return Warmup(_SHORTEST_WARMUP)
    updates = plan.epochs * per_epoch
    warmup, decay = Warmup(count_warmup(updates)), CosineDecay(updates)
    # Multiplying the two keeps a very short run below the full rate, from which it could not recover.
    return lambda update: warmup(update - first) * decay(update - first)
