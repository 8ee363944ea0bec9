"""What a metric is, and how names and functions become one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

from onward.errors import OnwardError
from onward.training.metrics.formulas import FORMULAS, Formula


@dataclass(frozen=True, repr=False)
class Metric:
    """`function(output, target)` gets NumPy arrays of all rows, and returns a number.

    With `per_batch`, no rows are kept: `per_batch(output, target)` returns an array for each batch, and
    `function` gets their sum. `maximize` says whether higher is better, and `percent` how it is shown.
    """

    function: Callable[..., Any]
    name: str = ""
    _: KW_ONLY
    maximize: bool | None = None
    percent: bool = False
    per_batch: Callable[[Any, Any], Any] | None = None
    # A task's default is dropped where it does not suit the model, since nobody asked for it.
    optional: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OnwardError(f"A metric is a name or a function, not {self.function!r}.")
        if not self.name:
            named = getattr(self.function, "func", self.function)  # a `partial` has no name of its own
            object.__setattr__(self, "name", getattr(named, "__name__", type(named).__name__).strip("<>"))

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __repr__(self) -> str:
        return self.name

    @property
    def formula(self) -> Formula | None:
        """None for a function of the user's own."""
        return self.function if isinstance(self.function, Formula) else None

    def format(self, value: float) -> str:
        return (
            f"{value:.2%}" if self.percent else f"{value:.4f}" if 0.1 <= abs(value) < 10 else f"{value:.6g}"
        )


MetricLike = str | Callable[..., Any] | Metric
MetricsLike = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike] | None


def find_metrics(given: MetricsLike, defaults: Iterable[MetricLike] = ()) -> tuple[Metric, ...]:
    """`given` is one metric, a list, or a dict by name. It adds to `defaults`."""
    if isinstance(given, Mapping):
        metrics = [replace(_find(metric), name=str(name)) for name, metric in given.items()]
    else:
        is_one = isinstance(given, str) or not isinstance(given, Iterable | None)
        metrics = list(map(_find, cast(Iterable[MetricLike], [given] if is_one else given or ())))
    found: dict[str, Metric] = {}
    for metric in metrics:
        if metric.name == "loss" or found.setdefault(metric.name, metric) != metric:
            raise OnwardError(
                f"Two figures are called {metric.name!r}. Name each in a dict: metrics={{'name': function}}."
            )
    return tuple(({m.name: replace(m, optional=True) for m in map(_find, defaults)} | found).values())


def _find(metric: MetricLike) -> Metric:
    if isinstance(metric, str):
        name = re.sub("[-_]", "", metric.lower())
        if name not in FORMULAS:
            raise OnwardError(
                f"There is no metric {metric!r}. Use one of {', '.join(FORMULAS)}, or a function."
            )
        return Metric(FORMULAS[name], name, maximize=FORMULAS[name].maximize, percent=FORMULAS[name].percent)
    found = metric if isinstance(metric, Metric) else Metric(metric)
    # No other word is safe to go by: a Brier score is better when it is lower.
    word = found.name.lower().rpartition("_")[2]
    if found.maximize is None and word in ("loss", "error", "accuracy"):
        return replace(found, maximize=word == "accuracy")
    return found


ACCURACY = _find("accuracy")
