"""Flash attention, forward and backward: ops whose kernels never hold all the scores at once.

`Attention(q, k, v, mask?)` gives `softmax(scale * q @ k.mT + mask) @ v`, and two numbers for each query that
its lowering may use to find the weights again. All but the mask have the same batch axes, and the mask needs
no gradient. With `zero_nan_rows`, a row of weights that is NaN counts as zeros.

`AttentionGradient(g, result, saved, q, k, v, mask?)` gives the gradients of `q`, `k` and `v`.
"""

from onward.ir.builder import emit
from onward.ir.types import TensorType
from onward.ir.value import Value

ATTENTION = "onward.Attention"
ATTENTION_GRADIENT = "onward.AttentionGradient"


def attention(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float, *, zero_nan_rows: bool
) -> Value:
    types = [TensorType(q.dtype, (*q.shape[:-1], size)) for size in (v.shape[-1], 2)]
    return emit(ATTENTION, [q, k, v, mask], {"scale": scale, "zero_nan_rows": zero_nan_rows}, types=types)[0]
