"""How far a run has come, and which of its epochs was the best."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from onward.errors import OnwardError
from onward.training.score import Score

# One line of metrics.jsonl.
Metrics = dict[str, Any]


@dataclass
class Progress:
    """The part of a checkpoint that is not tensors."""

    earlier_epochs: int = 0  # of this trainer's earlier `fit` calls, so that each shuffles differently
    updates: int = 0
    history: list[Metrics] = field(default_factory=list)
    kept_epoch: int = 0  # whose weights are kept as the best
    # Within the current epoch:
    position: int = 0  # a row offset, or a batch offset for the user's own batches
    score: Score = field(default_factory=Score)
    seconds: float = 0

    @property
    def order(self) -> int:
        """The number that seeds the shuffling of the current epoch."""
        return self.earlier_epochs + len(self.history)

    def end_epoch(self, val: Score | None) -> Metrics:
        metrics = {
            "epoch": len(self.history) + 1,
            "train_loss": self.score.loss,
            "train_accuracy": self.score.accuracy,
            "val_loss": val.loss if val else None,
            "val_accuracy": val.accuracy if val else None,
            "seconds": round(self.seconds, 3),
        }
        self.history, self.position, self.score, self.seconds = [*self.history, metrics], 0, Score(), 0
        return metrics

    def to_json(self) -> dict[str, Any]:
        """Checkpoints call the position `place`."""
        stored = vars(self) | {"score": {f.name: getattr(self.score, f.name) for f in fields(Score)}}
        stored["place"] = stored.pop("position")
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        values: dict[str, Any] = stored | {"position": stored["place"], "score": Score(**stored["score"])}
        del values["place"]
        return cls(**values)


def best_epoch(history: list[Metrics], monitor: str) -> int:
    """The first epoch with the lowest loss or the highest accuracy."""
    if history[-1][monitor] is None:
        raise OnwardError(f"There is no {monitor}, since the targets are not class labels. Monitor a loss.")
    sign = 1 if monitor.endswith("loss") else -1
    values = [(sign * m[monitor], m["epoch"]) for m in history if m[monitor] is not None]
    return int(min((pair for pair in values if not math.isnan(pair[0])), default=values[0])[1])
