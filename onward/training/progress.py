"""How far a run has come."""

from dataclasses import dataclass, field, fields
from typing import Any

from onward.training.score import Evaluation, Score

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

    def end_epoch(self, val: Evaluation | None) -> Metrics:
        metrics = {
            "epoch": len(self.history) + 1,
            "train_loss": self.score.loss,
            "train_accuracy": self.score.accuracy,
            **{f"train_loss_{name}": value for name, value in self.score.terms.items()},
            "val_loss": val.loss if val else None,
            "val_accuracy": val.accuracy if val else None,
            **{f"val_loss_{name}": value for name, value in (val.terms if val else {}).items()},
            **{f"val_{name}": value for name, value in (val.metrics if val else {}).items()},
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
