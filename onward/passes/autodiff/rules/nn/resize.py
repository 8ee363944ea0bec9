"""Resize. It is linear and separable, so its gradient applies one transposed matrix along each axis.

The matrices are not derived from the standard, but measured by running the same op on a test input, the
*probe*. So they agree with ONNX Runtime in every mode, and in how each coordinate is rounded.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.errors import UnsupportedError
from onward.ir import Array, TensorType, Value, array_of, constant, emit, op
from onward.ir.types import FLOAT32
from onward.passes.autodiff.registry import define

# Matmuls over blocks of an axis beat gathers until the blocks grow long. Each block adds nodes, so few exist.
_BLOCK = 32
_MAX_BLOCKS = 16
_MAX_MATMUL_LENGTH = 2048


@dataclass(frozen=True)
class _Resize:
    x: Value
    y: Value
    roi: Value | None
    scales: Value | None
    sizes: Value | None
    attrs: dict[str, Any]

    @property
    def axes(self) -> list[int]:
        return [axis % self.x.ndim for axis in self.attrs.get("axes") or range(self.x.ndim)]

    @property
    def crops(self) -> bool:
        return self.roi is not None and self.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"

    def probe(self, axis: int, rows: Value) -> Value:
        """[count, input length] -> [count, output length]: each row, resized as `axis` is."""
        count, length = rows.shape
        place = self.axes.index(axis)
        # If the aspect ratio is kept, the other axes affect the scale. Else one dummy axis replaces them.
        # It is resized whenever the real shape changes, since the runtime only copies if no size changes.
        tied = self.sizes is not None and self.attrs["keep_aspect_ratio_policy"] != "stretch"
        others = [other for other in self.axes if other != axis] if tied else []
        spare = [1 if self.x.shape == self.y.shape else 2]
        before = [self.x.shape[other] for other in others] or [1]
        after = [self.y.shape[other] for other in others] or spare
        roi = scales = sizes = None
        if self.roi is not None and self.crops:
            start, end = (self.roi.take([i]).astype(FLOAT32) for i in (place, place + len(self.axes)))
            roi = op.Concat([0] * len(before), start, [1] * len(before), end, axis=0)
        if self.scales is not None:
            scales = op.Concat(spare, self.scales.take([place]), axis=0)
        elif self.sizes is not None and others:
            sizes = self.sizes.take([self.axes.index(other) for other in (*others, axis)])
        else:
            sizes = constant([*spare, self.y.shape[axis]], np.int64)
        attrs = self.attrs | {"axes": range(2, 3 + len(before)), "extrapolation_value": 0.0}
        attrs |= {} if others else {"keep_aspect_ratio_policy": "stretch"}
        image = rows.reshape((1, count, *[1] * len(before), length)).expand((1, count, *before, length))
        result = TensorType(FLOAT32, (1, count, *after, self.y.shape[axis]))
        (resized,) = emit("Resize", [image, roi, scales, sizes], attrs, types=[result])
        return resized.reshape((count, math.prod(after), result.shape[-1])).take(0, axis=1)

    def keeps(self, axis: int) -> bool:
        """Whether `axis` is sure to pass unchanged, so that it needs no probe."""
        if self.x.shape[axis] != self.y.shape[axis]:
            return False
        if self.crops or self.attrs["keep_aspect_ratio_policy"] != "stretch":
            return False
        if self.scales is None:
            return True
        return self.scales.static and bool(array_of(self.scales)[self.axes.index(axis)] == 1)

    def taps(self, axis: int) -> tuple[Array, Array, Array]:
        """The input, the output and the weight of each entry of a static matrix, in linear time.

        No output reads two inputs that lie `period` apart. So one probe row with a 1 at every `period`-th
        place measures many inputs at once, and a row of 0, 1, 2, ... shows which of them an output read.
        """
        length, resized = self.x.shape[axis], self.y.shape[axis]
        period = min(length, 8 * math.ceil(length / resized if self.attrs["antialias"] else 1) + 4)
        residues, ramp = np.arange(period)[:, None], np.arange(length)
        measured = array_of(self.probe(axis, constant(np.vstack([ramp % period == residues, ramp]), FLOAT32)))
        weights, centres = measured[:-1], measured[-1]
        first = np.clip(np.rint(centres).astype(np.int64) - period // 2, 0, length - period)
        inputs = first + (residues - first) % period
        read = weights != 0
        return inputs[read], np.nonzero(read)[1], weights[read]


def _apply_along(matrix: Value, g: Value, axis: int) -> Value:
    """Applies `matrix` along an axis of `g`."""
    outer, inner = math.prod(g.shape[:axis]), math.prod(g.shape[axis + 1 :])
    matrix = matrix.astype(g.dtype)
    if inner == 1:
        product = g.reshape((outer, g.shape[axis])) @ matrix.mT
    else:
        product = matrix @ g.reshape((outer, g.shape[axis], inner))
    return product.reshape((*g.shape[:axis], matrix.shape[0], *g.shape[axis + 1 :]))


def _pull_back(g: Value, axis: int, length: int, inputs: Array, outputs: Array, weights: Array) -> Value:
    """Applies the transpose of a sparse matrix along an axis, in the form that suits it."""
    outer, resized, inner = g.shape[:axis], g.shape[axis], g.shape[axis + 1 :]
    repeats = resized // length
    repeating = resized == repeats * length == len(inputs) and (inputs == outputs // repeats).all()
    if repeating and (weights == 1).all() and (repeats == 1 or math.prod(inner) > 1):
        return g if repeats == 1 else g.reshape((*outer, length, repeats, *inner)).sum(axis + 1)
    form = _multiply_by_blocks if length <= _MAX_MATMUL_LENGTH else _gather_readers
    return form(g, axis, length, inputs, outputs, weights)


def _multiply_by_blocks(
    g: Value, axis: int, length: int, inputs: Array, outputs: Array, weights: Array
) -> Value:
    """The matrix is a narrow band, so a block of inputs needs only a short run of outputs."""
    size = length if length <= 2 * _BLOCK else max(_BLOCK, math.ceil(length / _MAX_BLOCKS))
    parts = []
    for start in range(0, length, size):
        own = inputs // size == start // size
        first, last = (int(outputs[own].min()), int(outputs[own].max())) if own.any() else (0, 0)
        matrix = np.zeros((min(size, length - start), last + 1 - first), np.float32)
        matrix[inputs[own] - start, outputs[own] - first] = weights[own]
        run = g if matrix.shape[1] == g.shape[axis] else g.slice(axis, first, last + 1)
        parts.append(_apply_along(constant(matrix), run, axis))
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def _gather_readers(g: Value, axis: int, length: int, inputs: Array, outputs: Array, weights: Array) -> Value:
    """Sums, for each input, the few outputs that read it."""
    first = np.full(length, g.shape[axis] - 1)
    np.minimum.at(first, inputs, outputs)
    ranks = outputs - first[inputs]
    band = np.zeros((ranks.max(initial=0) + 1, length), g.dtype)
    band[ranks, inputs] = weights
    readers = np.minimum(first + np.arange(len(band))[:, None], g.shape[axis] - 1)
    return (g.take(readers, axis) * band.reshape(band.shape + (1,) * (g.ndim - 1 - axis))).sum(axis)


def _resize(g: Value, y: Value, x: Value, *operands: Value | None, **attrs: Any) -> Value | None:
    if not g.size:
        return None
    roi, scales, sizes = (*operands, None, None, None)[:3]
    resize = _Resize(x, y, roi, scales, sizes, attrs)
    if resize.crops and attrs["antialias"] and x.ndim == 4 and x.shape[1] != y.shape[1]:
        # ONNX Runtime's kernel for this layout does not crop as its kernel for the probe does.
        raise UnsupportedError(
            "a channels-last Resize with antialias and a crop has no gradient; move the channels first"
        )
    static = all(operand is None or operand.static for operand in (roi, scales, sizes))
    for axis in sorted(axis for axis in resize.axes if not resize.keeps(axis)):
        if static:
            g = _pull_back(g, axis, x.shape[axis], *resize.taps(axis))
        else:
            g = _apply_along(resize.probe(axis, constant(np.eye(x.shape[axis]), FLOAT32)), g, axis)
    return g


def _placement(g: Value, y: Value, *_: Value | None, mode: str, **attrs: Any) -> None:
    """The gradient of `roi` and `scales`. It is zero in nearest mode: a small change picks the same pixel."""
    if mode != "nearest":
        raise UnsupportedError(f"a {mode} Resize has no gradient for its roi or scales; leave them fixed")


define("Resize", _resize, _placement, _placement)
