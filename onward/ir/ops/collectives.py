"""Collective ops: all-reduces over the ranks. No session runs them; a step is cut into segments there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.ir.builder import emit
from onward.ir.types import TensorType
from onward.ir.value import Node, Value

SUM = "ranks.Sum"
BUCKET_SUM = "ranks.BucketSum"
SPARSE_SUM = "ranks.SparseSum"
CONTRIBUTION = "ranks.Contribution"


def is_collective(node: Node) -> bool:
    return node.op in (SUM, BUCKET_SUM, SPARSE_SUM)


def sum_over_ranks(x: Value) -> Value:
    """An all-reduce of a small tensor that is needed at once. A rank without rows adds nothing."""
    return emit(SUM, [x], types=[x.type])[0]


def contribution(x: Value) -> Value:
    """`x`, but zero on a rank without rows."""
    return emit(CONTRIBUTION, [x], types=[x.type])[0]


def bucket_sum(values: Sequence[Value]) -> Sequence[Value]:
    """One all-reduce for several tensors of one dtype. It overlaps with the rest of the step."""
    return emit(BUCKET_SUM, values, types=[value.type for value in values])


def sparse_sum(
    values: Sequence[Value], *, largest: int | None = None, threshold: float | None = None
) -> tuple[Sequence[Value], Sequence[Value]]:
    """A sparse all-reduce. Returns the sums of the entries that were sent, and this rank's unsent entries.

    A rank sends its `largest` entries by magnitude, or those whose magnitude is at least `threshold`.
    """
    attrs = {"largest": largest, "threshold": threshold}
    outputs = emit(SPARSE_SUM, values, attrs, types=[value.type for value in values] * 2)
    return outputs[: len(values)], outputs[len(values) :]


@dataclass(frozen=True)
class Collective:
    """A collective between two segments. It works in place on `sent`; a sparse sum also fills `received`."""

    op: str
    attrs: Mapping[str, Any]
    sent: Mapping[str, TensorType]
    received: Mapping[str, TensorType]
