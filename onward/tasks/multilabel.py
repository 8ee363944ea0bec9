"""Multi-label classification: each row has several labels, and each is a yes or a no."""

from types import MappingProxyType

from onward.data import Dataset, Samples
from onward.data.request import Request
from onward.frontend.losses.binary import BCEWithLogitsLoss
from onward.frontend.losses.logits import last_activation
from onward.frontend.tensor import Tensor
from onward.ir import Value, op
from onward.ir.types import FLOAT32
from onward.tasks.answers import Predictor, Table, table_of_numbers
from onward.tasks.task import Clues, Task


class MultiLabel(Task):
    name, targets = "multilabel", "values"
    needs = "two or more labels for each row, each a yes, a no or a probability"
    losses = MappingProxyType({"binary_cross_entropy": BCEWithLogitsLoss})

    def suits(self, clues: Clues) -> bool:
        if clues.loss in self.losses:
            return clues.width != 1 and not (clues.info and clues.info.target_size == 1)
        # Under a loss of the user's own, the outputs need not be logits.
        return bool(clues.loss is None and clues.info and clues.info.multi_label)

    def accepts(self, data: Dataset, request: Request) -> bool:
        target = data.train.target
        return bool(
            data.info.target_size > 1 and target is not None and 0 <= target.min() <= target.max() <= 1
        )

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        return table_of_numbers(predictor.run(samples, _probabilities), predictor.info)


def _probabilities(scores: Tensor) -> Value:
    """The output is taken for logits, unless the model ends in an activation that makes probabilities."""
    output = scores.value.astype(FLOAT32)
    if last_activation(output, "Sigmoid", "Softmax"):
        return output
    return op.Exp(output) if last_activation(output, "LogSoftmax") else op.Sigmoid(output)
