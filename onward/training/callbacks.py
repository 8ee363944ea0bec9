"""The user's code that `fit` calls after each update and epoch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onward.errors import OnwardError


@dataclass
class Event:
    """`step` counts the updates. `loss` and `terms` are the update's, or the means of the epoch.

    `lr` and `grad_norm`, which is taken before clipping, are the last update's. After an epoch, `metrics`
    is its line of metrics.jsonl.
    """

    epoch: int
    step: int
    loss: float
    terms: Mapping[str, float]
    lr: float
    grad_norm: float
    metrics: Mapping[str, Any] | None = None
    stops: bool = field(default=False, repr=False)

    def stop(self) -> None:
        """Ends the run on all ranks. It is saved, and can be resumed."""
        self.stops = True


class Callback:
    def after_update(self, event: Event) -> None: ...
    def after_epoch(self, event: Event) -> None: ...

    def __call__(self, event: Event) -> None:
        (self.after_update if event.metrics is None else self.after_epoch)(event)


Listener = Callable[[Event], object]


def find_callbacks(given: Listener | Iterable[Listener] | None) -> tuple[Listener, ...]:
    found = tuple(given) if isinstance(given, Iterable) else () if given is None else (given,)
    for callback in found:
        if isinstance(callback, type) or not callable(callback):
            raise OnwardError(
                f"A callback is a function or an instance of `onward.Callback`, not {callback!r}."
            )
    return found
