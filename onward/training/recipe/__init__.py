"""What `fit` does for `optim.FineTune`: the head first, frozen BatchNorm statistics, and a schedule."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

from onward.errors import OnwardWarning
from onward.frontend.imported.pretrained import is_pretrained, moving_statistics
from onward.frontend.inputs import count_rows, inputs_of
from onward.frontend.optim import CosineDecay, Warmup
from onward.frontend.optim.fine_tune import set_rates
from onward.frontend.optim.schedules import Schedule
from onward.frontend.state import Parameter
from onward.training.agreement import take_from_rank_zero
from onward.training.feeds import Feed, RowFeed
from onward.training.plan import Plan
from onward.training.progress import Progress
from onward.training.recipe.probe import Pair, Prober, draw_batches, take_head

if TYPE_CHECKING:
    from onward.training.trainer import Trainer

WARMUP_SHARE = 0.1
_PROBED_ROWS = 2048
_WARMUP_OF_A_STREAM = 20


@contextmanager
def fine_tuning(
    trainer: Trainer,
    feed: Feed,
    plan: Plan,
    progress: Progress,
    *,
    rereadable: bool,
    say: Callable[[str], None],
) -> Iterator[None]:
    """Around the epochs of a run. One that is resumed has its head and its rates from the checkpoint."""
    model, optimizer = trainer.model, trainer.optimizer
    statistics, own_schedule = moving_statistics(model), optimizer.schedule
    try:
        # Small batches of other images would replace the statistics that the later layers were trained on.
        for statistic in statistics:
            statistic.frozen = True
        optimizer.schedule = own_schedule or _schedule(trainer, feed, plan, progress)
        if not progress.updates and is_pretrained(model) is False:
            message = "The weights look random, and FineTune's rates are too low to train from scratch."
            warnings.warn(message, OnwardWarning, stacklevel=6)
        fitted = _fit_head(trainer, feed, say) if rereadable and not progress.updates else frozenset()
        set_rates(model, trainer._state.slots, fitted)
        yield
    finally:
        optimizer.schedule = own_schedule
        for statistic in statistics:
            statistic.frozen = False


def _schedule(trainer: Trainer, feed: Feed, plan: Plan, progress: Progress) -> Schedule:
    """Counts from the start of this run, which need not be the trainer's first."""
    per_update = (
        trainer._accumulate * trainer.world_size * (plan.batch_size if isinstance(feed, RowFeed) else 1)
    )
    per_epoch = math.ceil((feed.length or 0) / per_update)
    first = progress.updates - len(progress.history) * per_epoch - math.ceil(progress.place / per_update)
    if not per_epoch:
        return Warmup(_WARMUP_OF_A_STREAM)
    warmup = int(WARMUP_SHARE * plan.epochs * per_epoch)
    schedule = Warmup(warmup, CosineDecay(plan.epochs * per_epoch - warmup))
    return lambda update: schedule(update - first)


def _fit_head(trainer: Trainer, feed: Feed, say: Callable[[str], None]) -> frozenset[Parameter]:
    batches = draw_batches(feed.samples, _PROBED_ROWS) if isinstance(feed, RowFeed) else _first(trainer, feed)
    first = next(batches, None)
    probe = first and Prober(trainer, first[0]).probe(chain([first], batches))
    fitted = take_head(trainer, probe, first) if probe and first else frozenset()
    names = dict(trainer.model.named_parameters())
    # The ranks may have seen other batches, so rank 0 decides.
    shared = trainer._world.share([[name for name, p in names.items() if p in fitted]])
    take_from_rank_zero(
        trainer._world, (names[name] for name in sorted({n for (own,) in shared for n in own}))
    )
    if probe and fitted:
        accuracy = (
            "" if probe.fit.accuracy is None else f": {probe.fit.accuracy:.1%} on rows left out of the fit"
        )
        say(f"Fitted the head alone to {len(probe.targets):,} training rows{accuracy}.")
    return frozenset(names[name] for name in shared[0][0])


def _first(trainer: Trainer, feed: Feed) -> Iterator[Pair]:
    rows = 0
    for x, y, _ in feed.epoch():
        if count := count_rows(inputs_of(trainer.model, x)):
            yield x, y
        if (rows := rows + count) >= _PROBED_ROWS:
            return
