"""From ids to vectors."""

import numpy as np

from onward.errors import OnwardError
from onward.frontend.nn import init
from onward.frontend.nn.arguments import whole
from onward.frontend.nn.module import Module
from onward.frontend.state import Parameter
from onward.frontend.tensor import Tensor
from onward.frontend.tensor.indexing import as_indices, require_below
from onward.ir import Value
from onward.ir.ops.gradients import scale_gradient
from onward.ir.types import INT64


def one_hot(ids: Tensor, num_classes: int) -> Tensor:
    checked = _checked(ids, whole("num_classes", num_classes), "classes")
    return Tensor(checked.unsqueeze(-1).equal(np.arange(num_classes)).astype(INT64))


def _checked(ids: Tensor, count: int, what: str) -> Value:
    indices = as_indices(ids.value, "Ids")
    require_below(indices, count, f"The id {{}} is outside the {what}, 0 to {count - 1}.")
    return indices


class Embedding(Module):
    """The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings = whole("num_embeddings", num_embeddings)
        self.embedding_dim = whole("embedding_dim", embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise OnwardError(f"padding_idx={padding_idx} is not one of the {num_embeddings} rows.")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        rows = init.generator().standard_normal((num_embeddings, embedding_dim), np.float32)
        if padding_idx is not None:
            rows[padding_idx] = 0
        self.weight = Parameter(rows)

    def forward(self, ids: Tensor) -> Tensor:
        indices = _checked(ids, self.weight.shape[0], "embedding's rows")
        return Tensor(look_up(self.weight.value, indices, self.padding_idx))


def look_up(table: Value, ids: Value, padding: int | None) -> Value:
    """The rows of `table`. The row `padding` gets no gradient."""
    rows = table.take(ids)
    if padding is None or table.static:
        return rows
    return scale_gradient(rows, (~ids.equal(padding)).astype(rows.dtype).unsqueeze(-1))
