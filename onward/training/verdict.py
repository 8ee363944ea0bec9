"""Says whether a run has failed: its model is no better than a constant answer, or worse than at first."""

import math
from collections import deque

import numpy as np

from onward.data.targets import Target
from onward.frontend.imported.pretrained import moving_statistics
from onward.frontend.nn.module import host_target
from onward.frontend.optim import FineTune
from onward.ir import Array
from onward.training.baseline import commonest_share, constant_loss
from onward.training.evaluation import inference_batch_size, score_feed
from onward.training.feeds import Feed, RowFeed
from onward.training.metrics.meter import Meter
from onward.training.progress import Metrics, Progress
from onward.training.score import Score
from onward.training.step.stepper import Stepper

_WATCHED_ROWS = 512
_RECENT_BATCHES = 256
_FEWEST_TARGETS = 10  # on fewer, a constant answer often wins by luck
_FEWEST_FOR_SIGNIFICANCE = 50  # on fewer, even a good model's lead is not statistically significant
_FEW_UPDATES = 100
_LOSS_MARGIN = 0.02


class Verdict:
    """Scores a fixed sample of rows before and after training. The user's own batches are not reread."""

    def __init__(
        self,
        stepper: Stepper,
        train: Feed,
        val: Feed | None,
        meter: Meter | None,
        *,
        pretrained: bool,
        scores_a_sample: bool,
    ) -> None:
        """With `meter`, the evaluation's program is reused, and a metric that cannot work fails at once."""
        self._stepper, self._val, self._meter = stepper, val, meter
        self._recent: deque[Array] = deque(maxlen=_RECENT_BATCHES)
        self._watched: RowFeed | None = None
        self._start: Score | None = None
        self._loss = stepper.loss
        # Class weights give up accuracy on purpose.
        self._is_weighted = any(
            getattr(self._loss, name, None) is not None for name in ("weight", "pos_weight")
        )
        self._was_pretrained = pretrained
        rows = next((feed.samples for feed in (val, train) if isinstance(feed, RowFeed)), None)
        if rows and scores_a_sample:
            size = inference_batch_size(rows, stepper.world.world_size)
            count = math.ceil(_WATCHED_ROWS / (step := size * stepper.world.world_size)) * step
            drawn = np.sort(np.random.default_rng(0).permutation(len(rows))[:count])
            self._watched = RowFeed(rows.subset(drawn), size, stepper.world)
            self._start = score_feed(stepper, self._watched, meter=meter)

    def observe(self, target: Target, score: Score) -> None:
        """Called after each update, with the target of one of its batches."""
        if self._watched is None:
            self._start = self._start or score
            if isinstance(target, np.ndarray):
                self._recent.append(target.copy())

    def failure(self, progress: Progress, epoch: Metrics) -> str | None:
        """A message if the run has failed. The model must hold the weights of `epoch`."""
        if self._start is None:
            return None
        end = score_feed(self._stepper, self._watched, meter=self._meter) if self._watched else None
        now = (end.loss, end.accuracy) if end else (epoch["train_loss"], epoch["train_accuracy"])
        final = (epoch["val_loss"], epoch["val_accuracy"]) if self._val else now
        targets = self._targets()
        problem = self._no_better(targets, *final) or _worse(
            self._start, now[0], None if self._is_weighted else now[1]
        )
        if problem is None:
            return None
        learned = self._no_better(targets, epoch["train_loss"], epoch["train_accuracy"]) is None
        return f"The run has failed: {problem}. {self._cause(progress, learned=learned)}"

    def _targets(self) -> Array | None:
        """The targets of the rows that are judged, or else of recent training batches."""
        feed = self._val if isinstance(self._val, RowFeed) else self._watched
        if feed is None and len({target.shape[1:] for target in self._recent}) == 1:
            return host_target(self._stepper.model, np.concatenate([np.atleast_1d(y) for y in self._recent]))
        target = feed and feed.samples.target
        return host_target(self._stepper.model, target) if isinstance(target, np.ndarray) else None

    def _no_better(self, targets: Array | None, loss: float, accuracy: float | None) -> str | None:
        """Says how the model fails to beat a constant answer, if it does."""
        if targets is None or targets.size < _FEWEST_TARGETS:
            return None
        least = constant_loss(targets, self._loss)
        has_lower_loss = least is not None and loss < least * (1 - _LOSS_MARGIN)
        if accuracy is None:
            problem = f"its loss is {loss:.4g}, and always giving the average answer gets {least or 0:.4g}"
            return problem if least and not has_lower_loss else None
        share, count = commonest_share(targets, self._loss)
        margin = min(2 * _standard_error(share, count), (1 - share) / 4)
        luck = margin if count >= _FEWEST_FOR_SIGNIFICANCE else 0
        if (
            share == 1
            or accuracy > share + luck
            or (has_lower_loss and (accuracy > share or self._is_weighted))
        ):
            return None
        return f"its accuracy is {accuracy:.1%}, and always giving the commonest answer gets {share:.1%}"

    def _cause(self, progress: Progress, *, learned: bool) -> str:
        """`learned` says whether the training steps beat a constant answer."""
        model, losses = self._stepper.model, [epoch["train_loss"] for epoch in progress.history]
        if self._was_pretrained and not isinstance(self._stepper.optimizer, FineTune):
            return (
                "The learning rate may not suit pretrained weights, or they expect another scale of input. "
                "Leave out --optimizer, --lr and --momentum (in Python, use `optim.FineTune()`), or check "
                "--mean and --std."
            )
        if losses[-1] > losses[0] or (self._start and max(losses) > 3 * self._start.loss > 0):
            return "The training loss has risen, so the learning rate is probably too high."
        if learned and self._val:
            return (
                "The model does better on the training rows. It needs more of them, or the held-out rows "
                "differ from them in their labels or their preparation."
            )
        if learned and moving_statistics(model):
            return (
                "The training steps did better. BatchNorm's statistics need more updates, or larger batches."
            )
        if progress.updates < _FEW_UPDATES:
            return f"There were too few updates ({progress.updates}). Give more epochs, or smaller batches."
        return (
            "The learning rate may be far too high or too low, or the inputs do not tell the answer. "
            "Check that each row has its own label, and the scale of the inputs."
        )


def _worse(start: Score, loss: float, accuracy: float | None) -> str | None:
    """A classifier is judged by its accuracy, as its held-out loss may well rise while it improves."""
    if accuracy is not None and start.accuracy is not None:
        if accuracy < start.accuracy - max(2 * _standard_error(start.accuracy, start.labelled), 0.01):
            return f"its accuracy fell from {start.accuracy:.1%} before training to {accuracy:.1%}"
    elif not loss <= start.loss + 5 * _LOSS_MARGIN * abs(start.loss):
        return f"its loss rose from {start.loss:.4g} before training to {loss:.4g}"
    return None


def _standard_error(share: float, count: float) -> float:
    return math.sqrt(share * (1 - share) / max(count, 1))
