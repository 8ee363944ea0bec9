"""Finds the logits behind a model's last activation, from which cross-entropy is numerically stable."""

import math
from typing import NamedTuple

from onward.ir import Node, Value, replay
from onward.ir.schema import RESHAPES


class Activated(NamedTuple):
    activation: Node
    moves: list[Node]  # from the output back to the activation

    def logits(self) -> Value:
        """The activation's input, arranged as the output is."""
        x = self.activation.operands[0]
        for move in reversed(self.moves):
            (x,) = replay(move, [x, *move.inputs[1:]])
        return x

    def normalises(self, axis: int) -> bool:
        """Whether a softmax runs over what has become `axis` of the output."""
        for move in self.moves:
            x, y = move.operands[0], move.outputs[0]
            if move.op == "Transpose":
                axis = (move.attrs.get("perm") or range(x.ndim)[::-1])[axis]
                continue
            same = [
                other
                for other in range(x.ndim)
                if _length_and_stride(x, other) == _length_and_stride(y, axis)
            ]
            if not same:
                return False
            axis = same[0]
        return bool(self.activation.attrs["axis"] % self.activation.outputs[0].ndim == axis)


def last_activation(y: Value, *kinds: str) -> Activated | None:
    """The node of one of `kinds` whose result `y` is, perhaps rearranged or cast."""
    moves = []
    while (move := y.made_by("Cast", "Identity", "Transpose", *RESHAPES)) and y.is_float:
        moves.append(move)
        y = move.operands[0]
    activation = y.made_by(*kinds)
    return None if activation is None else Activated(activation, moves)


def _length_and_stride(x: Value, axis: int) -> tuple[int, int]:
    """These identify an axis across a reshape."""
    return x.shape[axis], math.prod(x.shape[axis + 1 :])
