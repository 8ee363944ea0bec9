"""Training on a stream of batches, update by update."""

from collections.abc import Iterable, Iterator

from onward.training.feeds import Portion
from onward.training.score import Score
from onward.training.step.stepper import Stepper


def run_updates(stepper: Stepper, portions: Iterable[Portion]) -> Iterator[tuple[list[Portion], Score]]:
    """After each update, its batches and all ranks' score on them. The last update may have fewer."""
    group, score = [], Score()
    for portion in portions:
        group.append(portion)
        score += stepper.train(portion.x, portion.y)
        if not stepper.pending_batches:
            yield group, score
            group, score = [], Score()
    if group:
        stepper.flush()
        yield group, score
