"""Multi-label classification: each row has several labels, and each is a yes or a no."""

from types import MappingProxyType

from onward.data import DataInfo, Dataset, Samples
from onward.data.request import Request
from onward.frontend.imported.model import ImportedModel
from onward.frontend.losses.binary import BCEWithLogitsLoss
from onward.frontend.losses.logits import last_activation
from onward.frontend.tensor import Tensor
from onward.ir import Value, op
from onward.ir.types import FLOAT32
from onward.tasks.answers import Predictor, Table, table_of_numbers
from onward.tasks.task import Clues, Task
from onward.training.metrics import Metric
from onward.training.preparation.folder import ModelFolder
from onward.training.preparation.needs import output_width
from onward.training.preparation.standalone import Splice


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

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        if classes or output_width(model) not in (None, data.info.target_size):
            model.new_head(classes or data.info.target_size, logits=not classes)
        else:
            super().shape(model, data, classes, folder)

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        return ["f1"]

    def decode(self, splice: Splice) -> None:
        scores = splice.rows(splice.scores)
        finish = {None: "Sigmoid", "LogSoftmax": "Exp"}.get(splice.activation, "Identity")
        probabilities = splice.op(finish, scores)
        splice.output("label", splice.op("Greater", probabilities, 0.5), [None])
        splice.output("probabilities", probabilities, [None])

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        return table_of_numbers(predictor.run(samples, _probabilities), predictor.info)


def _probabilities(scores: Tensor) -> Value:
    """The output is taken for logits, unless the model ends in an activation that makes probabilities."""
    output = scores.value.astype(FLOAT32)
    if last_activation(output, "Sigmoid", "Softmax"):
        return output
    return op.Exp(output) if last_activation(output, "LogSoftmax") else op.Sigmoid(output)
