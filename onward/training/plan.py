"""What `Trainer.fit` was asked to do."""

import math
from dataclasses import dataclass
from numbers import Integral

from onward.errors import OnwardError
from onward.training.callbacks import Listener
from onward.training.metrics import ACCURACY, Metric, find_metrics
from onward.training.metrics.formulas import FORMULAS
from onward.training.progress import Metrics

_MONITORS = ("val_loss", "val_accuracy", "train_loss", "train_accuracy")


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch_size: int
    shuffle: bool
    resume: bool
    checkpoint_every: float
    patience: int | None
    keep_best: bool
    monitor: str | None
    tensorboard: bool = False
    metrics: tuple[Metric, ...] = ()
    callbacks: tuple[Listener, ...] = ()
    # Whether a sample of rows is scored, to check the data before the run and to judge the run after it.
    scores_a_sample: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size") + (() if self.patience is None else ("patience",)):
            if not isinstance(count := getattr(self, name), Integral) or count < 1:
                raise OnwardError(f"{name} must be a whole number from 1, not {count!r}.")
        if not self.checkpoint_every >= 0:
            raise OnwardError(f"checkpoint_every is in seconds, and cannot be {self.checkpoint_every}.")
        # To monitor a metric is to ask for it.
        if (name := (self.monitor or "").lower().replace("-", "_").removeprefix("val_")) in FORMULAS:
            others = {metric.name: metric for metric in self.metrics}
            if name != "accuracy" and (name not in others or others[name].optional):
                object.__setattr__(self, "metrics", (*(others | {name: find_metrics(name)[0]}).values(),))

    def monitored(self, *, validated: bool) -> str:
        """The metric that decides which epoch is the best."""
        if self.monitor is None:
            return "val_loss" if validated else "train_loss"
        known = [*_MONITORS, *(f"val_{metric}" for metric in self.metrics if metric.name != "accuracy")]
        spellings = (self.monitor, self.monitor.lower().replace("-", "_"))
        name = next((name for s in spellings for name in (s, f"val_{s}") if name in known), None)
        if name is None:
            raise OnwardError(f"Cannot monitor {self.monitor!r}. Use one of {', '.join(known)}.")
        if name.startswith("val") and not validated:
            raise OnwardError(f"There is no {name} without held-out data. Give some, or monitor train_loss.")
        if (metric := self.metric(name)) and metric.maximize is None:
            raise OnwardError(
                f"Cannot monitor {name} without knowing whether higher is better. "
                "Give the metric as `onward.Metric(function, maximize=True)`, or with False."
            )
        return name

    def metric(self, key: str) -> Metric | None:
        """The metric behind a key of metrics.jsonl. None for a loss."""
        name = key.partition("_")[2]
        return next((metric for metric in (*self.metrics, ACCURACY) if metric.name == name), None)

    def best_epoch(self, history: list[Metrics]) -> int:
        """The first epoch with the best value of the monitor."""
        monitor = self.monitored(validated=history[-1]["val_loss"] is not None)
        if history[-1].get(monitor, math.nan) is None:
            raise no_accuracy(monitor)
        sign = -1 if (metric := self.metric(monitor)) and metric.maximize else 1
        # A resumed run may have a metric that its earlier epochs lack.
        values = [(sign * m[monitor], m["epoch"]) for m in history if m.get(monitor) is not None]
        defined = (pair for pair in values if not math.isnan(pair[0]))
        return int(min(defined, default=(0, history[-1]["epoch"]))[1])

    def is_out_of_patience(self, history: list[Metrics]) -> bool:
        return bool(self.patience and history and len(history) - self.best_epoch(history) >= self.patience)


def no_accuracy(monitor: str) -> OnwardError:
    return OnwardError(f"There is no {monitor}, since the targets are not class labels. Monitor a loss.")
