"""Loss and accuracy, as sums that add up over batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Score:
    total: float = 0
    count: float = 0
    correct: float = 0
    labelled: float = 0
    term_sums: Mapping[str, Sequence[float]] = field(default_factory=dict, hash=False, repr=False)

    @property
    def terms(self) -> dict[str, float]:
        """The mean of each named term of the loss."""
        return {name: total / count if count else 0.0 for name, (total, count) in self.term_sums.items()}

    @property
    def loss(self) -> float:
        return self.total / self.count if self.count else 0.0

    @property
    def accuracy(self) -> float | None:
        """None unless the targets are class labels."""
        return self.correct / self.labelled if self.labelled else None

    def __add__(self, other: "Score") -> "Score":
        terms = dict(self.term_sums)
        for name, (total, count) in other.term_sums.items():
            earlier = terms.get(name, (0, 0))
            terms[name] = earlier[0] + total, earlier[1] + count
        return Score(
            self.total + other.total,
            self.count + other.count,
            self.correct + other.correct,
            self.labelled + other.labelled,
            terms,
        )


FIELDS = 4  # the numbers of a score, with which its packed form begins


@dataclass(frozen=True)
class Evaluation(Score):
    """The score of a whole data set. Each of its metrics is an attribute too."""

    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy", super().accuracy)

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(f"The score has no {name!r}. Ask for a metric with `metrics=`.")
        return self.metrics[name]
