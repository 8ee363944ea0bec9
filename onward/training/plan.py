"""What `Trainer.fit` was asked to do."""

from dataclasses import dataclass
from numbers import Integral

from onward.errors import OnwardError
from onward.training.progress import Metrics, best_epoch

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

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size") + (() if self.patience is None else ("patience",)):
            if not isinstance(count := getattr(self, name), Integral) or count < 1:
                raise OnwardError(f"{name} must be a whole number from 1, not {count!r}.")
        if not self.checkpoint_every >= 0:
            raise OnwardError(f"checkpoint_every is in seconds, and cannot be {self.checkpoint_every}.")

    def monitored(self, *, validated: bool) -> str:
        """The metric that decides which epoch is the best."""
        if self.monitor is None:
            return "val_loss" if validated else "train_loss"
        name = self.monitor.lower().replace("-", "_")
        if name not in _MONITORS:
            raise OnwardError(f"Cannot monitor {self.monitor!r}. Use one of {', '.join(_MONITORS)}.")
        if name.startswith("val") and not validated:
            raise OnwardError(f"There is no {name} without held-out data. Give some, or monitor train_loss.")
        return name

    def is_out_of_patience(self, history: list[Metrics]) -> bool:
        if not (self.patience and history):
            return False
        monitor = self.monitored(validated=history[-1]["val_loss"] is not None)
        return len(history) - best_epoch(history, monitor) >= self.patience
