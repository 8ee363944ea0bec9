"""Recognises tensors that were computed by a formula and not learned, from their elements.

Each test of a layer's weight looks for an exact structure that neither training nor random initialisation
produces. Layers are also initialised to a constant or to the identity, so those alone prove nothing.
"""

import re

import numpy as np

from onward.ir import Array

# An additive attention mask holds numbers of at least this magnitude.
_MASKED = 1e4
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


def is_uniform(array: Array) -> bool:
    flat = array.reshape(-1)
    return bool((flat[:_SAMPLE] == flat[:1]).all() and (flat == flat[:1]).all())


def is_vector(array: Array) -> bool:
    return array.size == max(array.shape, default=1)


def is_mask(array: Array) -> bool:
    sample = np.unique(array.reshape(-1)[:_SAMPLE])
    if len(sample) > 2 or len(levels := np.unique(array).astype(np.float64)) > 2:
        return False
    return bool(np.abs(levels).max() >= _MASKED) or (levels.tolist() == [0, 1] and not is_vector(array))


def is_grid(array: Array) -> bool:
    """Many whole or half numbers, such as positions or anchor boxes."""
    sample = array.reshape(-1)[:_SAMPLE].astype(np.float64)
    return array.size >= 16 and not is_uniform(sample) and bool((2 * sample == np.round(2 * sample)).all())


def is_ramp(vector: Array) -> bool:
    """Evenly spaced numbers, such as the bin centres of a distribution whose mean a layer takes."""
    steps = np.diff(vector[:_SAMPLE].astype(np.float64))
    long_enough = len(vector) >= (4 if vector[0] == 0 else 8)
    return long_enough and bool(steps[0]) and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def is_lattice(array: Array) -> bool:
    """Coordinates that advance by a few fixed steps, perhaps with several boxes at each place."""
    if array.size < 16 or is_vector(array) or not np.isfinite(array).all():
        return False
    for axis in range(array.ndim):
        lines = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])[:, :_SAMPLE]
        lines = lines[:: max(len(lines) // 64, 1) | 1].astype(np.float64)
        tolerance = 1e-6 * np.abs(lines).max()
        for lag in range(1, min(lines.shape[1] // 4, 9) + 1):
            steps = lines[:, lag:] - lines[:, :-lag]
            even = np.abs(steps[:, lag:] - steps[:, :-lag]) <= tolerance
            moves = steps[:, lag:][even & (np.abs(steps[:, lag:]) > 100 * tolerance)]
            kinds = np.count_nonzero(np.diff(np.sort(moves)) > 2 * tolerance)
            if even.mean() >= 0.5 and len(moves) >= max(0.15 * even.size, 6) and kinds < 12:
                return True
    return False


def is_whole(array: Array) -> bool:
    sample = array.flat[:_SAMPLE].astype(np.float64)
    return bool((sample == np.round(sample)).all())


def is_window(array: Array) -> bool:
    """A window function, such as Hann's. A periodic one is symmetric without its first element."""
    if array.size < 8 or not is_vector(array) or is_uniform(array):
        return False
    taper = array.reshape(-1).astype(np.float64)
    rises = (np.diff(taper[: len(taper) // 2]) > -1e-6).all()
    return bool(rises) and any(np.allclose(each, each[::-1], atol=1e-5) for each in (taper, taper[1:]))


def is_position_table(array: Array) -> bool:
    """Sinusoidal and rotary tables begin with the sine or cosine of the position itself."""
    table = array.squeeze()
    if table.ndim != 2 or len(table) < 4:
        return False
    column = table[:64, 0].astype(np.float64)
    positions = np.arange(len(column))
    return any(np.allclose(column, wave(positions), atol=4e-3) for wave in (np.sin, np.cos))


def is_frequencies(array: Array) -> bool:
    """A falling geometric series, as rotary embeddings and attention slopes hold."""
    if array.size < 4 or not is_vector(array) or not (array > 0).all():
        return False
    steps = np.diff(np.log(array.reshape(-1).astype(np.float64)))
    return bool(steps[0] < -1e-2 and np.allclose(steps, steps[0], rtol=1e-2))


def is_filter_bank(kernels: Array) -> bool:
    """Long one-channel filters that are each a windowed sinusoid: a Fourier transform as a convolution."""
    filters = kernels.squeeze()
    if filters.ndim != 2 or kernels.shape[1] != 1 or filters.shape[1] < 16 or len(filters) < 4:
        return False
    power = np.abs(np.fft.rfft(filters[:: max(len(filters) // 64, 1)].astype(np.float64))) ** 2
    power = power[power.sum(1) > 1e-12]
    near_peak = np.abs(np.arange(power.shape[1]) - power.argmax(1)[:, None]) <= 2
    distinct = len(np.unique(power.argmax(1)))
    return distinct >= 3 and bool(((power * near_peak).sum(1) > 0.97 * power.sum(1)).all())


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
