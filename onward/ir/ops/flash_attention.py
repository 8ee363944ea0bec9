"""Flash attention, forward and backward: ops whose kernels never hold all the scores at once.

`Attention(q, k, v, mask?, coarse?, fine?)` gives `softmax(scale * q @ k.mT + mask) @ v`, and two float32
numbers for each query that its lowering may use to find the weights again. The mask needs no gradient. With
`zero_nan_rows`, a row of weights that is NaN counts as zeros.

`k` and `v` have the same batch axes. If these hold fewer heads than those of `q`, consecutive heads share.

With dropout, a weight is multiplied by `keep_scale` if its draw exceeds `threshold`, and is zero otherwise.
The draws are the outer product `coarse * fine` of random_mask.py, and `fine` covers whole rows of weights.

`AttentionGradient(g, result, saved, *inputs)` gives the gradients of `q`, `k` and `v`.
"""

from typing import NamedTuple

from onward.ir.builder import emit
from onward.ir.types import FLOAT32, TensorType
from onward.ir.value import Value

ATTENTION = "onward.Attention"
ATTENTION_GRADIENT = "onward.AttentionGradient"


class Dropout(NamedTuple):
    coarse: Value
    fine: Value
    threshold: int
    keep_scale: float


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    scale: float,
    *,
    zero_nan_rows: bool,
    dropout: Dropout | None = None,
) -> Value:
    types = [TensorType(q.dtype, (*q.shape[:-1], v.shape[-1])), TensorType(FLOAT32, (*q.shape[:-1], 2))]
    inputs, attrs = [q, k, v, mask], {"scale": scale, "zero_nan_rows": zero_nan_rows}
    if dropout:
        inputs += [dropout.coarse, dropout.fine]
        attrs |= {"threshold": dropout.threshold, "keep_scale": dropout.keep_scale}
    return emit(ATTENTION, inputs, attrs, types=types)[0]
