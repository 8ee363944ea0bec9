"""Random changes to training images, drawn from (seed, epoch, sample) alone."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from onward.ir import Array


def epoch_entropy(seed: int, epoch: int) -> np.random.SeedSequence:
    """The seed sequence for all random choices of one epoch. `seed` may be negative."""
    return np.random.SeedSequence(int(seed) % 2**64, spawn_key=(int(epoch),))


def sample_bits(seed: int, epoch: int, samples: NDArray[np.int64]) -> NDArray[np.uint64]:
    """64 random bits for each sample: SplitMix64, which can jump straight to any place in its stream."""
    key = epoch_entropy(seed, epoch).generate_state(1, np.uint64)
    bits: NDArray[np.uint64] = key + samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class CropAndFlip:
    """Pads NCHW images with black, crops them back to size at random, and mirrors half of them."""

    padding: int = 4

    def __call__(self, images: Array, bits: NDArray[np.uint64]) -> Array:
        rows, channels, height, width = images.shape
        pad, offsets = self.padding, 2 * self.padding + 1
        mirrored = (bits & np.uint64(1)).astype(bool)
        top, left = np.divmod((bits >> np.uint64(1)).astype(np.int64) % offsets**2, offsets)

        padded = np.zeros((rows, channels, height + 2 * pad, width + 2 * pad), images.dtype)
        padded[:, :, pad : pad + height, pad : pad + width] = images
        windows = sliding_window_view(padded, (rows, channels, height, width))[0, 0]
        crops: Array = windows[top, left, np.arange(rows)]
        crops[mirrored] = crops[mirrored, :, :, ::-1]
        return crops
