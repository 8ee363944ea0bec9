"""The collectives in the step of one rank among several.

The counts are summed after the forward pass, and the backward pass starts from one over that total. So each
rank holds its part of the mean gradient, and the exchange is a plain sum.
"""

from collections.abc import Sequence

import numpy as np

from onward.frontend.state import Buffer, Parameter
from onward.frontend.trace import Trace
from onward.ir import TensorType, Value, constant, op, scope
from onward.ir.ops.collectives import contribution, sparse_sum, sum_over_ranks
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from onward.passes import buckets
from onward.training.exchange.dist_option import BF16, FP16, PARTIAL, TOP_K, DistOption
from onward.training.step.state import TrainingState
from onward.training.step.tracer import Gradients, Reducer, Sums, packed


class AllReduce(Reducer):
    """Serves one trace."""

    def __init__(
        self, state: TrainingState, option: DistOption, ranks: int, agreed: Sequence[Parameter] | None
    ) -> None:
        """`agreed` lists the parameters to exchange, where the ranks do not reach the same ones."""
        self.exchanged: list[Parameter] = []
        self._state, self._option, self._ranks, self._agreed = state, option, ranks, agreed
        self._zero = constant(0, FLOAT32)

    def sum_score(self, score: Sums) -> Sums:
        sums = sum_over_ranks(packed(score))
        return {name: sums.take(position) for position, name in enumerate(score)}

    def contribute(self, score: Sums, gradients: Gradients) -> Gradients:
        # A bucket of nothing but these zeros must also come after the counts.
        self._zero = score["count"] * 0
        return {parameter: contribution(g) for parameter, g in gradients.items()}

    def sum_gradients(self, trace: Trace, gradients: Gradients) -> Gradients:
        self.exchanged = list(gradients if self._agreed is None else self._agreed)
        types = {parameter: TensorType(parameter.dtype, parameter.shape) for parameter in self.exchanged}
        sums: Gradients = {}
        with scope("exchange"):
            for bucket in buckets.plan_buckets(types):
                parts = [
                    gradients[p] if p in gradients else self._zero.astype(p.dtype).expand(p.shape)
                    for p in bucket
                ]
                sums.update(zip(bucket, self._exchange(trace, bucket, parts), strict=True))
        return sums

    def on_all_ranks(self, condition: Value) -> Value:
        return sum_over_ranks((~condition).astype(FLOAT32)) < 1

    def _exchange(self, trace: Trace, bucket: list[Parameter], parts: list[Value]) -> list[Value]:
        if self._option.name == PARTIAL:
            return [part * self._ranks for part in parts]
        if self._option.is_sparse:
            return self._exchange_sparse(trace, bucket, parts)
        if self._option.name == FP16 and not self._state.loss_scale:  # a loss scale must see the overflow
            limit = buckets.FLOAT16_LIMIT / self._ranks
            parts = [op.Clip(part, -limit, limit) for part in parts]
        return buckets.dense_sums(parts, {FP16: FLOAT16, BF16: BFLOAT16}.get(self._option.name))

    def _exchange_sparse(self, trace: Trace, bucket: list[Parameter], parts: list[Value]) -> list[Value]:
        residuals = [residual_of(self._state, parameter) for parameter in bucket]
        owed = [part.astype(FLOAT32) + left.value for part, left in zip(parts, residuals, strict=True)]
        if self._option.name == TOP_K:
            sums, kept = buckets.top_k_sums(owed, self._option.spars)
        else:  # `spars` is at the scale of a rank's own mean
            sums, kept = sparse_sum(owed, threshold=self._option.spars / self._ranks)
        for residual, value in zip(residuals, kept, strict=True):
            trace.write(residual, value)
        return [total.astype(parameter.dtype) for total, parameter in zip(sums, bucket, strict=True)]


def residual_of(state: TrainingState, parameter: Parameter) -> Buffer:
    if parameter not in state.residuals:
        state.residuals[parameter] = Buffer(np.broadcast_to(np.float32(0), parameter.shape))
    return state.residuals[parameter]
