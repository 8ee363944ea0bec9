"""Recognises convolution and matmul weights that were computed by a formula and not learned.

Each test looks for an exact structure that neither training nor random initialisation produces. Layers are
also initialised to a constant or to the identity, so those alone prove nothing.
"""

import re

import numpy as np

from onward.frontend.imported.analysis.tables import is_ramp, is_uniform, is_vector
from onward.ir import Array

_SAMPLE = 4096
_FIXED_DIAGONAL = re.compile(r"(^|[._/])(eye|identity|(add|sub)_mean|mean_?shift)([._/]|$)", re.IGNORECASE)
# A row of each usual conversion: to luma (BT.601, its studio range, BT.709, the plain mean), and back to red.
_COLOUR_ROWS = np.sort(
    [
        *([0.299, 0.587, 0.114], [0.257, 0.504, 0.098], [65.481, 128.553, 24.966]),
        *([0.2126, 0.7152, 0.0722], [1 / 3] * 3),
        *([1, 0, 1.402], [1, 0, 1.14], [1, 0, 1.5748], [1.164, 0, 1.596]),
    ]
)


def fixed_filter(name: str, weight: Array, *, convolves: bool) -> str | None:
    """A description of `weight` if it is such a fixed filter, and otherwise None."""
    if not np.isfinite(weight.flat[:_SAMPLE]).all():
        return None
    if convolves and weight.ndim < 3:  # a single kernel, which the graph reshapes
        weight = weight[None, None]
    if convolves and (found := _fixed_kernels(weight)):
        return found
    matrix = weight.reshape(len(weight), -1) if convolves else np.atleast_2d(weight.squeeze())
    if matrix.ndim != 2:
        return None
    # A learned average of three inputs starts at 1/3 each, like a conversion to grey.
    may_be_colours = matrix.size <= 12 and (convolves or not is_uniform(matrix))
    if may_be_colours and (_converts_colours(matrix) or _converts_colours(matrix.T)):
        return "a conversion of colours"
    if is_uniform(matrix):
        return None
    if is_vector(matrix):
        return "evenly spaced numbers" if is_ramp(matrix.ravel()) else None
    if _is_one_to_one(matrix):
        return _selection(name, weight, matrix)
    for rows in (matrix, matrix.T):
        if _are_waves(rows):
            return "the filters of a Fourier or cosine transform"
        if _are_bands(rows):
            return "a bank of bands, as for mel scales or interpolation"
    return None


def _fixed_kernels(weight: Array) -> str | None:
    kernels = weight.reshape(weight.shape[0] * weight.shape[1], -1)
    taps, depthwise = kernels.shape[1], weight.shape[1] == 1
    if taps < 2 or not (depthwise or _are_mirrored(kernels[:_SAMPLE])):
        return None
    kernels = kernels[kernels.any(axis=1)].astype(np.float64)
    if (np.count_nonzero(kernels, axis=1) < 2).all():
        return None
    if (kernels == kernels[:, :1]).all():
        averages = len(kernels) == len(weight) and np.allclose(kernels.sum(axis=1), 1, atol=2e-3)
        return "a box filter" if averages else None
    if _are_mirrored(kernels) and (taps > 2 or depthwise):
        return "symmetric filters, as for blurring, edges or resampling"
    if depthwise and taps > 2 and len(np.unique(kernels, axis=0)) <= min(4, len(kernels) // 3):
        return "the same filters for every channel"
    if weight.size == 2 and kernels.max() == 1 and -1 <= kernels.min() <= -0.9:
        return "a pre-emphasis filter"
    return None


def _are_mirrored(kernels: Array) -> bool:
    """Whether each kernel is symmetric or antisymmetric under a rotation by 180 degrees."""
    kernels = kernels.astype(np.float64)
    misfits = [np.abs(kernels - sign * kernels[:, ::-1]).max(axis=1) for sign in (1, -1)]
    return bool((np.minimum(*misfits) <= 1e-5 * np.abs(kernels).max(axis=1)).all())


def _converts_colours(rows: Array) -> bool:
    if rows.shape[1] != 3 or (is_uniform(rows) and len(rows) > 1):
        return False
    ordered = np.sort(rows.astype(np.float64))[:, None]
    return bool(np.isclose(ordered, _COLOUR_ROWS, rtol=1e-3, atol=6e-4).all(axis=2).any())


def _is_one_to_one(matrix: Array) -> bool:
    """Whether each row and each column has at most one nonzero element."""
    if np.count_nonzero(matrix[0]) > 1:
        return False
    return all(np.count_nonzero(matrix, axis=axis).max() == 1 for axis in (0, 1))


def _selection(name: str, weight: Array, matrix: Array) -> str | None:
    rows, columns = np.nonzero(matrix)
    taps = matrix.shape[1] // weight.shape[1] if weight.ndim > 2 and len(weight) == len(matrix) else 1
    channels, places = np.divmod(columns, taps)
    if np.array_equal(channels, rows % (matrix.shape[1] // taps)) and is_uniform(places):
        return "an identity, by its name" if _FIXED_DIAGONAL.search(name) else None
    ones = len(rows) == min(matrix.shape) > 2 and (matrix[rows, columns] == 1).all()
    return "a permutation" if ones else None


def _are_waves(rows: Array) -> bool:
    """Sinusoids of several frequencies, perhaps under a window."""
    length = rows.shape[1]
    if len(rows) < 4 or length < 8 or len(rows) > 4 * length:
        return False
    rows = rows[:: max(len(rows) // 16, 1) | 1].astype(np.float64)
    rows = rows[np.abs(rows).max(axis=1) > 1e-6 * np.abs(rows).max()]
    sizes = np.abs(rows)
    if np.count_nonzero(sizes) < sizes.size / 4 or len(np.unique(sizes)) < 3:
        return False
    power = np.abs(np.fft.rfft(rows * np.hanning(length) ** 2)) ** 2
    if len(np.unique(power.argmax(axis=1))) < 3:
        return False
    # A wave's magnitude is symmetric over whole or half periods. Other waves still have a sparse spectrum.
    mirrored = any(np.allclose(x, x[:, ::-1], atol=1e-3 * sizes.max()) for x in (sizes, sizes[:, 1:]))
    return mirrored or bool((np.median(power, axis=1) < 1e-9 * power.max(axis=1)).all())


def _are_bands(rows: Array) -> bool:
    """Whether each row is a single peak among zeros, further right than that of the row before."""
    if min(rows.shape) < 4 or (rows[:4] < 0).any() or rows.min() < 0:
        return False
    if rows[-1, 0] > 1e-6 * float(rows.max()):  # spares a large dense matrix the float64 copies below
        return False
    rows = rows[rows.any(axis=1)].astype(np.float64)
    inside = rows > 1e-6 * rows.max()
    starts, ends = inside.argmax(axis=1), -inside[:, ::-1].argmax(axis=1)
    if len(np.unique(starts)) < 4 or (np.diff(starts) < 0).any() or (np.diff(ends) < 0).any():
        return False
    slopes = np.diff(rows * inside, axis=1)
    has_fallen = np.logical_or.accumulate(slopes < 0, axis=1)
    return inside.sum(axis=1).max() > 1 and not (has_fallen & (slopes > 0)).any()
