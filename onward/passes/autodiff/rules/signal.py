"""Fourier transforms. They are linear, so each gradient is the adjoint transform."""

import math
from collections.abc import Sequence

import numpy as np

from onward.ir import Node, Value, array_of, constant, ints_of, op
from onward.ir.ops.indexing import along_axis, iota, positions_along, resized
from onward.ir.types import INT64
from onward.passes.autodiff.registry import Cotangents, define, flat, joint
from onward.passes.autodiff.rules.indexing import ungather


def _dft(
    g: Value,
    y: Value,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    def adjoint(along: int) -> Value:
        size = y.shape[along]
        if not inverse:
            if onesided:
                size = x.shape[along] if length is None else ints_of(length)[0]
            back = op.DFT(resized(g, along, size), None, along, inverse=1) * size
        else:
            back = op.DFT(g, None, along, onesided=onesided) / size
            if onesided:  # each inner bin also stands for its mirror image
                bins = positions_along(along, back.shape)
                back = back * (1 + ((bins > 0) & (2 * bins < size)).astype(x.dtype))
        return resized(resized(back, along, x.shape[along]), -1, x.shape[-1])

    signal_axes = range(x.ndim - 1)
    changed = [candidate for candidate in signal_axes if x.shape[candidate] != y.shape[candidate]]
    return along_axis(constant(-2) if axis is None else axis, changed or signal_axes, x.ndim, adjoint)


define("DFT", _dft)
flat("MelWeightMatrix")


@joint("STFT")
def _stft(node: Node, incoming: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    (g,), (x, step, window, length) = incoming, (*node.inputs, None, None)[:4]
    assert g is not None and x is not None and step is not None
    batch, frames, bins, _ = g.shape
    signal = x.reshape([batch, x.shape[1], math.prod(x.shape[2:])])
    length = constant(window.size) if window is not None else length
    assert length is not None
    # A length that is known only at run time is at most this; the basis is zero past the true one.
    size = ints_of(length)[0] if length.static else 2 * bins - 1 if node.attrs["onesided"] else bins
    basis = _basis(bins, size, length.astype(INT64), signal)
    spread = (g.reshape([batch, frames, 2 * bins]) @ basis).reshape([batch, frames, size, signal.shape[2]])
    times = op.Min(iota([frames, 1]) * step.astype(INT64) + iota([size]), x.shape[1] - 1)
    weighted = spread if window is None else spread * window.unsqueeze(1)
    to_window = (spread * signal.take(times, axis=1)).sum([0, 1, 3])
    return [ungather(weighted, times, signal.shape, 1).reshape(x.shape), None, to_window]


def _basis(bins: int, size: int, length: Value, signal: Value) -> Value:
    """The Jacobian of the bins' real and imaginary parts with respect to a frame's samples."""
    times = iota([1, size, 1])
    turns = op.Mod(iota([bins, 1, 1, 1]) * times, length).astype(signal.dtype) / length.astype(signal.dtype)
    phases = np.array([[0, -0.25], [0.25, 0]])[:, None, : signal.shape[2]]  # cos, sin; -sin, cos
    waves = op.Cos((turns + phases) * (2 * math.pi)).masked(times < length)
    basis = waves.reshape([2 * bins, size * signal.shape[2]])
    return constant(array_of(basis)) if basis.static else basis
