"""Adding up the cotangents that reach a value."""

from collections import defaultdict
from typing import NamedTuple

from onward.ir import TensorType, Value, full, ints_of, op


class _Piece(NamedTuple):
    """A cotangent that is zero outside one range of one axis, such as the gradient of a slice."""

    axis: int
    start: int
    content: Value
    whole: Value


class Totals:
    """Pieces that lie side by side are joined by one Concat, so n slices of a tensor cost one pass, not n."""

    def __init__(self) -> None:
        self._sums: dict[Value, Value] = {}
        self._pieces: dict[Value, list[_Piece]] = defaultdict(list)

    def add(self, value: Value, cotangent: Value) -> None:
        if (piece := _as_piece(cotangent)) is not None:
            self._pieces[value].append(piece)
        else:
            self._add_whole(value, cotangent)

    def of(self, value: Value) -> Value | None:
        pieces = sorted(self._pieces.pop(value, ()), key=lambda piece: (piece.axis, piece.start))
        while pieces:
            joined, pieces = _join(pieces)
            self._add_whole(value, joined)
        return self._sums.get(value)

    def _add_whole(self, value: Value, cotangent: Value) -> None:
        self._sums[value] = self._sums[value] + cotangent if value in self._sums else cotangent


def _as_piece(cotangent: Value) -> _Piece | None:
    pad = cotangent.made_by("Pad")
    if pad is None or pad.attrs["mode"] != "constant" or len(pad.inputs) != 2 or not pad.operands[1].static:
        return None
    widths = ints_of(pad.operands[1])
    axes = {position % cotangent.ndim for position, width in enumerate(widths) if width}
    if len(axes) != 1 or min(widths) < 0:
        return None
    (axis,) = axes
    return _Piece(axis, widths[axis], pad.operands[0], cotangent)


def _join(pieces: list[_Piece]) -> tuple[Value, list[_Piece]]:
    """Joins the first of the sorted pieces with later ones that do not overlap. Also returns the rest."""
    axis, _, _, whole = pieces[0]

    def zeros(length: int) -> list[Value]:
        shape = (*whole.shape[:axis], length, *whole.shape[axis + 1 :])
        return [full(TensorType(whole.dtype, shape), 0)] if length else []

    parts, others, end = [], [], 0
    for piece in pieces:
        if piece.axis == axis and piece.start >= end:
            parts += [*zeros(piece.start - end), piece.content]
            end = piece.start + piece.content.shape[axis]
        else:
            others.append(piece)
    if len(others) == len(pieces) - 1:
        return whole, others
    return op.Concat(*parts, *zeros(whole.shape[axis] - end), axis=axis), others
