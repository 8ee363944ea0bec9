"""The part of the scoring graph that metrics read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from onward.errors import OnwardError
from onward.frontend.losses import Loss
from onward.frontend.losses.base import Criterion, Predictions, predictions_under
from onward.frontend.losses.binary import BCEWithLogitsLoss
from onward.frontend.losses.classes import CrossEntropyLoss
from onward.frontend.losses.regression import MSELoss
from onward.frontend.losses.several import LossPerTarget, paired
from onward.frontend.tensor import Tensor


class Seen(NamedTuple):
    """Tensors while tracing, and arrays afterwards."""

    rows: list[tuple[int, str, Any, Any]]  # the target's position, and the fields of `Predictions`
    output: Any
    offered: set[tuple[str, int]]  # each kind that could have been read, with its number of columns


@dataclass(frozen=True)
class Observer:
    """Hashable, as it is a part of the program's key."""

    kinds: frozenset[str]
    keeps_output: bool
    is_one_hot: bool  # tells class probabilities from several labels, where the loss does not

    def __call__(self, loss: Loss, output: Any, target: Any) -> Seen:
        parts = _parts(loss, output, target) if self.kinds else ()
        found = [(position, each) for position, part in enumerate(parts) for each in self._predictions(*part)]
        rows = [(n, kind, Tensor(y), Tensor(wanted)) for n, (kind, y, wanted) in found if kind in self.kinds]
        offered = {(each.kind, each.scores.shape[1]) for _, each in found}
        return Seen(rows, output if self.keeps_output else None, offered)

    def _predictions(self, loss: Loss, output: Any, target: Any) -> list[Predictions]:
        if not isinstance(target, Tensor):
            return []
        if isinstance(loss, Criterion):
            return predictions_under(loss, output, target)
        # A user's function does not say what the output means, so offer each reading that fits the shapes.
        if self.is_one_hot or not target.value.is_float:
            with suppress(OnwardError):
                return predictions_under(CrossEntropyLoss(), output, target)
        found = []
        for guess in (BCEWithLogitsLoss(), MSELoss()):
            with suppress(OnwardError):
                found += predictions_under(guess, output, target)
        return found


def _parts(loss: Loss, output: Any, target: Any) -> list[tuple[Loss, Any, Any]]:
    """The loss, the output and the target, for each of several targets that can be matched to an output."""
    if isinstance(loss, LossPerTarget):
        return list(loss.matched(output, target).values())
    with suppress(OnwardError):
        return [(loss, *pair) for pair in paired(output, target).values()]
    return [(loss, output, target)]
