"""Recognises tensors that were computed by a formula and not learned, from their elements alone."""

import numpy as np

from onward.ir import Array

# An additive attention mask holds numbers of at least this magnitude.
_MASKED = 1e4
_SAMPLE = 4096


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
