"""Regression: each row has one or more numbers, and the model's output is the answer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from onward.data import DataInfo, Dataset, Samples
from onward.data.readers.arrays import needs_float64
from onward.data.request import Request
from onward.frontend.losses.ranking import MarginRankingLoss
from onward.frontend.losses.regression import HuberLoss, L1Loss, MSELoss
from onward.ir import Array
from onward.tasks.answers import Predictor, Table, number_columns, table_of_numbers
from onward.tasks.task import Clues, Task
from onward.training.metrics import Metric
from onward.training.preparation.standalone import Splice

_MSE, _RANKING = "mse", "margin_ranking"


class Regress(Task):
    name, targets = "regress", "values"
    needs = "one or more numbers for each row"
    losses = MappingProxyType({_MSE: MSELoss, "l1": L1Loss, "huber": HuberLoss, _RANKING: MarginRankingLoss})

    def suits(self, clues: Clues) -> bool:
        return True

    def accepts(self, data: Dataset, request: Request) -> bool:
        # A model with one output can learn the number of the class.
        return not data.info.classes or request.model.outputs == 1

    def model_info(self, data: Dataset, loss: str | None) -> DataInfo:
        return replace(data.info, classes=None, target_size=2) if loss == _RANKING else data.info

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        # Columns in different units have no error in common.
        return (
            []
            if loss not in self.losses or loss == _RANKING
            else ["r2" if len(number_columns(info)) > 1 else "rmse"]
        )

    def decode(self, splice: Splice) -> None:
        value, columns = splice.rows(splice.scores), number_columns(splice.card.info)
        if any((column.mean, column.std) != (0, 1) for column in columns):
            mean, std = np.array([(column.mean, column.std) for column in columns]).T
            value = splice.op("Add", splice.op("Mul", splice.cast(value, np.float64), std), mean)
            value = value if needs_float64(mean, std) else splice.cast(value, np.float32)
        splice.output("value", value, [None])

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        return table_of_numbers(predict_numbers(predictor, samples), predictor.info)


def predict_numbers(predictor: Predictor, samples: Samples) -> Iterator[Array]:
    """Yields the output in the units of the label columns, where training has standardised them."""
    columns = number_columns(predictor.info)
    is_scaled = any((column.mean, column.std) != (0, 1) for column in columns)
    for output in predictor.run(samples):
        if not is_scaled or output[0].size != len(columns):
            yield output
            continue
        # float64 holds a large mean, and the rounding drops digits that the float32 output never had.
        wide = output.reshape(len(output), -1).astype(np.float64)
        values = [
            (numbers * column.std + column.mean).round(7 - math.floor(math.log10(column.std)))
            for numbers, column in zip(wide.T, columns, strict=True)
        ]
        yield np.stack(values, axis=1).reshape(output.shape)
