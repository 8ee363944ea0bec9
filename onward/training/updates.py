"""Training on a stream of batches, update by update."""

from collections.abc import Iterable, Iterator

from onward.training.feeds import RankBatch
from onward.training.score import Score
from onward.training.step.stepper import Stepper


def run_updates(stepper: Stepper, batches: Iterable[RankBatch]) -> Iterator[tuple[list[RankBatch], Score]]:
    """Trains, and yields each update's batches and all ranks' score on them. The last may have fewer."""
    group: list[RankBatch] = []
    score = Score()
    for batch in batches:
        latest = stepper.train(batch.x, batch.y)
        score = score + latest if group else latest
        group.append(batch)
        if not stepper.pending_batches:
            yield group, score
            group = []
    if group:
        stepper.flush()
        yield group, score
